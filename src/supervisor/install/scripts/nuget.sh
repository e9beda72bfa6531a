# shellcheck shell=sh
# `default` prints NuGet's own feed. `install CONFIG SPECS` fills /workspace with assemblies.
set -eu

export DOTNET_GENERATE_ASPNET_CERTIFICATE=false DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE=1
export DOTNET_SKIP_WORKLOAD_INTEGRITY_CHECK=1 NUGET_CERT_REVOCATION_MODE=offline MSBUILDDISABLENODEREUSE=1
# There is nothing to migrate, and NuGet would take a file lock for that, which a policy may deny.
mkdir -p "$HOME/.local/share/NuGet/Migrations"
: >"$HOME/.local/share/NuGet/Migrations/1"
if [ "$1" = default ]; then
    sources=$("$TOOLCHAIN" nuget list source --format short)
    echo "$sources" | sed -n 's/^E[A-Z]* //p'
    exit
fi
echo "$2" >NuGet.Config
shift 2

references=
for spec; do
    case $spec in
    *@*\**) version=${spec#*@} ;;
    *@*) version="[${spec#*@}]" ;;
    *) version='*' ;;
    esac
    references="$references<PackageReference Include=\"${spec%@*}\" Version=\"$version\" />"
done

cat >set.csproj <<END
<Project Sdk="Microsoft.NET.Sdk">
  <PropertyGroup>
    <TargetFramework>net\$(BundledNETCoreAppTargetFrameworkVersion)</TargetFramework>
    <RuntimeIdentifier>\$(NETCoreSdkPortableRuntimeIdentifier)</RuntimeIdentifier>
    <SelfContained>false</SelfContained>
    <UseAppHost>false</UseAppHost>
    <EnableRuntimePackDownload>false</EnableRuntimePackDownload>
    <DisableTransitiveFrameworkReferenceDownloads>true</DisableTransitiveFrameworkReferenceDownloads>
    <CopyLocalLockFileAssemblies>true</CopyLocalLockFileAssemblies>
    <NuGetAudit>false</NuGetAudit>
  </PropertyGroup>
  <ItemGroup>$references</ItemGroup>
  <Target Name="Gather" DependsOnTargets="ResolveReferences">
    <ItemGroup>
      <Own Include="@(ReferencePath)" Condition="'%(ReferencePath.FrameworkReferenceName)' == ''" />
    </ItemGroup>
    <Copy SourceFiles="@(Own)" DestinationFolder="/workspace/.references" />
    <Copy SourceFiles="@(ReferenceCopyLocalPaths)"
          DestinationFiles="@(ReferenceCopyLocalPaths->'/workspace/%(DestinationSubDirectory)%(Filename)%(Extension)')" />
    <WriteLinesToFile File="/workspace/references.rsp"
          Lines="-nowarn:1701,1702;@(Own->'-reference:&quot;/packages/.references/%(Filename)%(Extension)&quot;')" />
  </Target>
</Project>
END
"$TOOLCHAIN" msbuild set.csproj -restore -target:Gather -nologo -verbosity:minimal -maxCpuCount:1 >&2
