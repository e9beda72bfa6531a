use std::collections::BTreeMap;

use super::*;
use crate::Result;
use crate::image::ImageConfig;

fn plan_with(text: &str, arguments: &[(&str, &str)], target: Option<&str>) -> Result<Vec<StageSteps>> {
    let arguments = BTreeMap::from_iter(arguments.iter().map(|&(name, value)| (name.into(), value.into())));
    let config = ImageConfig {
        env: vec![("BASE".into(), "base".into())],
        cmd: vec!["sh".into()],
        ..ImageConfig::default()
    };
    Stages::select(&Dockerfile::parse(text)?, &arguments, target)?.steps(|_| config.clone())
}

fn last_stage(text: &str) -> StageSteps {
    plan_with(text, &[], None).unwrap().pop().unwrap()
}

fn runs(stage: &StageSteps) -> Vec<&RunStep> {
    stage
        .steps
        .iter()
        .filter_map(|step| if let Action::Run(run) = &step.action { Some(run) } else { None })
        .collect()
}

fn scripts(text: &str) -> Vec<String> {
    runs(&last_stage(text)).iter().map(|run| run.argv.last().unwrap().clone()).collect()
}

#[test]
fn lines_are_joined_as_docker_joins_them() {
    let text =
        "# syntax=docker/dockerfile:1.7\n\n from a\n  run a \\ \n # no\n\n  b # yes\nRun c\\\\\nRUN\td\\";
    assert_eq!(scripts(text), ["a   b # yes", "c\\\\", "d"]);
    assert_eq!(scripts(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), scripts(text));
    assert_eq!(Vec::from_iter(last_stage(text).steps.iter().map(|step| step.line)), [4, 8, 9]);
    assert_eq!(scripts("#ESCAPE = `\nFROM a\nRUN a`\nb\\\nRUN c"), ["ab\\", "c"]);
    assert_eq!(scripts("# a comment\n# escape=`\nFROM a\nRUN a`"), ["a`"]);
}

#[test]
fn here_documents_go_to_the_shell_or_are_the_script() {
    for (run, script) in [
        ("<<EOF\r\n# a\r\n\r\nb \\\r\nEOF", "# a\n\nb \\\n"),
        ("<<-'A B'\n\ta\n\tA B", "a\n"),
        ("cat >a << \"X\" && cat <<Y>b\n$1\nX\n2\nY", "cat >a << \"X\" && cat <<Y>b\n$1\nX\n2\nY\n"),
        ("echo '<<A' $(( 1 <<2 )) <<<b # <<C", "echo '<<A' $(( 1 <<2 )) <<<b # <<C"),
    ] {
        assert_eq!(scripts(&format!("FROM a\nRUN {run}\nRUN next")), [script, "next"]);
    }
    let stage = last_stage("FROM a\nRUN <<E\n#!/usr/bin/env python3\nE");
    assert_eq!(runs(&stage)[0].argv, ["/usr/bin/env", "python3"]);
    assert_eq!(runs(&stage)[0].script.as_deref(), Some("#!/usr/bin/env python3\n"));
}

#[test]
fn variables_are_expanded_as_docker_expands_them() {
    for (word, value) in [
        ("$V-${V}_$NONE$", "a/b.c.d-a/b.c.d_$"),
        (r#"'$V \'"$V \$ \" \n"\ \$V"#, r#"$V \a/b.c.d $ " \n $V"#),
        ("${E:-x}${E-y}${NONE-${BASE}}${V:+p}${E:+q}${E+r}${V:?no}", "xbasepra/b.c.d"),
        ("${V#*.},${V##*.},${V%.*},${V%%.*},${V#x}", "c.d,d,a/b.c,a/b,a/b.c.d"),
        ("${V/./-},${V//./},${V/b*/x}", "a/b-c.d,a/bcd,a/x"),
    ] {
        let config = last_stage(&format!("FROM a\nENV V=a/b.c.d E=\nENV V=new OUT={word}")).config;
        assert_eq!(config.env.last(), Some(&("OUT".into(), value.into())));
    }
    let config = last_stage("FROM a\nENV PATH /x y:$PATH").config;
    assert!(config.env[1].1.starts_with("/x y:/usr/local/sbin:"));
}

#[test]
fn an_argument_lasts_from_its_line_to_the_end_of_the_stages_that_follow_from_it() {
    let text = "ARG G=g H=h I=image\nFROM --platform=$BUILDPLATFORM $I:1 AS One\nRUN a\nARG G A=1 B=2 BASE=no TARGETOS\n\
                ENV B=3\nFROM one\nRUN b";
    let stages = plan_with(text, &[("A", "given"), ("OTHER", "x")], None).unwrap();
    assert_eq!([&stages[0].base, &stages[1].base], [&Base::Image("image:1".into()), &Base::Stage(0)]);
    let shown = |stage| {
        let variables = runs(stage)[0].variables.iter().filter(|(name, _)| *name != "PATH");
        Vec::from_iter(variables.map(|(name, value)| format!("{name}={value}"))).join(" ")
    };
    assert_eq!(
        [shown(&stages[0]), shown(&stages[1])],
        ["BASE=base", "A=given B=3 BASE=base G=g TARGETOS=linux"]
    );
    assert_eq!(Vec::from_iter(stages[1].config.env.iter().map(|(name, _)| name)), ["BASE", "PATH", "B"]);
}

#[test]
fn only_the_stages_that_the_target_needs_are_built() {
    let text = "FROM a AS a\nFROM b AS b\nFROM scratch AS c\nCOPY --from=0 x y\nFROM d\nCOPY --from=C x y";
    let indexes =
        |target| Vec::from_iter(plan_with(text, &[], target).unwrap().iter().map(|stage| stage.index));
    assert_eq!([None, Some("B"), Some("c")].map(indexes), [vec![0, 2, 3], vec![1], vec![0, 2]]);
    assert!(plan_with(text, &[], Some("x")).unwrap_err().to_string().ends_with("It has a, b, c"));
}

#[test]
fn the_config_records_what_sandboxes_use() {
    let text = "FROM a\nWORKDIR /a\nWORKDIR ../../b/./c\nUSER ${U:-app}:7\nSHELL [\"bash\", \"-ec\"]\nENTRYPOINT go\n\
                LABEL a=b\nEXPOSE 80\nVOLUME /v\nSTOPSIGNAL 9\nHEALTHCHECK --interval=1s CMD x\nMAINTAINER it's me";
    let ImageConfig { working_dir, user, entrypoint, cmd, .. } = last_stage(text).config;
    assert_eq!(
        [working_dir, user, entrypoint.join(" "), cmd.join(" ")],
        ["/b/c", "app:7", "bash -ec go", ""]
    );
    assert_eq!(last_stage("FROM a\nCMD [\"x\", \"$y\"]\nENTRYPOINT []").config.cmd, ["x", "$y"]);
}

#[test]
fn what_is_wrong_or_unsupported_is_refused_with_its_line() {
    let doubling = "ARG A=aaaaaaaa\n".to_owned() + &"ARG A=$A$A\n".repeat(40);
    for (text, cause) in [
        ("ONBUILD RUN a", "line 2: ONBUILD is not supported"),
        ("ADD https://a.test/b /", "line 2: ADD of a URL is not"),
        ("ARG U=http://a.test\nADD $U /", "line 3: ADD of a URL is not"),
        ("RUN --mount=type=cache,target=/a b", "line 2: RUN --mount is not"),
        ("RUN --network=none b", "line 2: RUN --network is not"),
        ("RUN \\\n --security=insecure b", "line 2: RUN --security is not"),
        ("COPY --parents a b", "line 2: COPY --parents is not"),
        ("COPY --chmod=u+x a b", "line 2: --chmod=u+x is not"),
        ("COPY --from a b c", "line 2: COPY --from takes its value after an ="),
        ("COPY --from=0 a b", "line 2: --from=0 is not an earlier stage"),
        ("COPY a", "line 2: COPY needs a source and a destination"),
        ("FROM --platform=linux/s390x a", "line 2: FROM --platform=linux/s390x is not"),
        ("FROM $NONE", "line 2: the name after FROM is empty"),
        ("FROM a AS x\nFROM a AS X", "line 3: an earlier stage is named x"),
        ("RUN a\n && b", "line 3: \"&&\" is not an instruction"),
        ("RUN <<EOF\na\n EOF", "line 2: the here-document \"EOF\" does not end"),
        ("RUN []", "line 2: RUN needs a program"),
        ("SHELL bash", "line 2: SHELL takes a JSON array"),
        ("ENV A=b c", "line 2: ENV takes NAME=VALUE"),
        ("ENV A=\"b", "line 2: a closing \" is missing"),
        ("ENV A=${B:1}", "line 2: this form of ${B} is not"),
        ("ENV A=${B:?why}", "line 2: B is not set: \"why\""),
        ("USER a b", "line 2: a user is NAME or UID"),
        (&doubling, "128 KiB or longer"),
        (&format!("ENV A={}", "${B:-".repeat(100)), "line 2: variables are nested"),
        (&"RUN a\n".repeat(2000), "more than 2000 instructions"),
    ] {
        let error = plan_with(&format!("FROM a\n{text}"), &[], None).unwrap_err().to_string();
        assert!(error.contains(cause), "{cause}: {error}");
    }
    for (text, cause) in [
        ("", "it has no FROM"),
        ("RUN a", "line 1: RUN comes before any FROM"),
        ("# syntax=a.test/dockerfile:1\nFROM a", "line 1: # syntax=a.test/dockerfile:1 is not"),
        (&format!("{doubling}FROM a"), "expand to over 32 MiB"),
    ] {
        let error = plan_with(text, &[], None).unwrap_err().to_string();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}
