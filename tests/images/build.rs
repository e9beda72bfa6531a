//! Building images from Dockerfiles, through the library and the command.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use stockade::{Build, BuildEvent, Command, ErrorCode, Image, Limits, Policy, Result, Stockade};
use tempfile::TempDir;

use crate::images::http_server::{HttpServer, respond};
use crate::images::{self, Layer};
use crate::support::caller::Caller;
use crate::support::cgroup::Cgroup;
use crate::support::{self, is_root};

const RANDOM: &str = "cat /proc/sys/kernel/random/uuid";

/// A context, and a cache of its own.
struct Project {
    folder: TempDir,
    stockade: Stockade,
    base: String,
    /// The tag names it, and nothing should ask it.
    registry: HttpServer,
    tag: String,
    policy: Policy,
    events: Arc<Mutex<Vec<BuildEvent>>>,
}

impl Project {
    async fn new() -> Option<Self> {
        let (folder, base) = (support::public_folder(), images::busybox()?);
        let stockade = support::builder().image_cache(folder.path().join("cache")).build().await.unwrap();
        let registry = HttpServer::start(|_, stream| respond(stream, 404, &[], ""));
        let tag = format!("{}/built:1", registry.address);
        Some(Self {
            folder,
            stockade,
            base,
            registry,
            tag,
            policy: Policy::named("build").unwrap(),
            events: Arc::default(),
        })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("context").join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        fs::set_permissions(self.path(name), Permissions::from_mode(0o644)).unwrap();
        self
    }

    /// `BUSYBOX` stands for that image.
    fn dockerfile(&self, text: &str) -> Build {
        self.write("Dockerfile", text.replace("BUSYBOX", &self.base));
        let events = self.events.clone();
        Build::new(self.path(""), &self.tag).on_event(move |event| events.lock().unwrap().push(event.clone()))
    }

    async fn build(&self, build: &Build) -> Result<Image> {
        self.events.lock().unwrap().clear();
        self.stockade.images().build(&self.policy, build).await
    }

    /// The lines that were not taken from the cache.
    fn lines_run(&self) -> Vec<usize> {
        let line = |event: &BuildEvent| match event {
            BuildEvent::Step { line, cached: false, .. } => Some(*line),
            _ => None,
        };
        self.events.lock().unwrap().iter().filter_map(line).collect()
    }

    fn output(&self) -> String {
        let text = |event: &BuildEvent| {
            if let BuildEvent::Output(chunk) = event { chunk.text().into() } else { String::new() }
        };
        self.events.lock().unwrap().iter().map(text).collect()
    }

    /// What a script prints in the built image, on one line.
    async fn show(&self, script: &str) -> String {
        let policy = Policy::default().image(&self.tag).allow_root(true);
        let out = self.stockade.run(&policy, Command::new("/bin/sh").args(["-ec", script])).await.unwrap();
        assert!(out.success(), "{}", out.stderr.text());
        Vec::from_iter(out.stdout.text().split_whitespace()).join(" ")
    }

    async fn refusal(&self, text: &str) -> String {
        self.build(&self.dockerfile(text)).await.unwrap_err().to_string()
    }

    /// `stockade image build`, with a cache that any user may make.
    fn command(&self, caller: &Caller, subcommand: &str) -> std::process::Command {
        fs::set_permissions(&self.folder, Permissions::from_mode(0o777)).unwrap();
        let mut command = caller.command(subcommand);
        command.env("XDG_CACHE_HOME", self.folder.path().join("command"));
        if subcommand == "image build" {
            command.args(["--tag", &self.tag]).arg(self.path(""));
        }
        command
    }
}

/// The exit status, stdout and stderr.
fn finish(command: &mut std::process::Command) -> (i32, String, String) {
    let out = command.output().unwrap();
    (
        out.status.code().unwrap(),
        String::from_utf8(out.stdout).unwrap(),
        String::from_utf8(out.stderr).unwrap(),
    )
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in {text:?}");
}

#[tokio::test]
async fn run_steps_change_the_image_with_its_variables_shell_and_folder() {
    let Some(project) = Project::new().await else { return };
    let text = r#"ARG BASE=none
from $BASE
ARG WHO=nobody GONE=soon
ENV GREETING="hello $WHO" PATH=/opt/bin:$PATH
RUN pwd && mkdir /workspace && rm /bin/vi && \
    echo "$GREETING $GONE" >/workspace/a
WORKDIR /app
RUN ["touch", "$WHO"]
SHELL ["/bin/env", "VIA=shell", "sh", "-c"]
RUN cat >b <<EOF && echo to stderr >&2
$VIA
EOF
RUN <<EOF
#!/bin/awk -f
BEGIN { print "awk" >"c" }
EOF
"#;
    let build = project.dockerfile(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let image =
        project.build(&build.arg("BASE", &project.base).arg("WHO", "you").arg("TYPO", "")).await.unwrap();
    assert_eq!((project.lines_run(), project.output()), (vec![5, 7, 8, 10, 13], "/\nto stderr\n".into()));
    assert_eq!(project.events.lock().unwrap()[0], BuildEvent::UnusedArgument("TYPO".into()));
    let shown =
        project.show("pwd; ls; cat /workspace/a b c; echo $GREETING ${PATH%%:*} $GONE; ! ls /bin/vi").await;
    assert_eq!(shown, "/app $WHO b c hello you soon shell awk hello you /opt/bin");
    assert!(image.built && image.name == project.tag);
    assert_eq!(project.stockade.images().pull(&Policy::default().image(&project.tag)).await, Ok(image));
    assert_eq!(project.registry.connections(), 0);
}

#[tokio::test]
async fn copy_puts_files_where_docker_puts_them() {
    let Some(project) = Project::new().await else { return };
    for name in [
        "a.txt",
        "b.txt",
        "c d",
        "src/x/y",
        "src/x/y.pyc",
        "src/.wh.a",
        "src/logs/1",
        "src/logs/keep",
        "tree/link/z",
    ] {
        project.write(name, format!("{name}\n"));
    }
    project.write(".dockerignore", "# Old Mac line ends\r**/*.pyc\rsrc/logs\r!src/logs/keep\rb.*\r");
    symlink("/bin/sh", project.path("src/sh")).unwrap();
    symlink("/src/../a.txt", project.path("alias")).unwrap();
    let base = images::Image::from_busybox()
        .unwrap()
        .layer(Layer::new().folder("real").symlink("link", "/real"))
        .build();
    let text = format!(
        "FROM {}\nCOPY src /out\nCOPY *.txt none* alias /tmp\nCOPY --chmod=750 [\"c d\", \"new/name\"]\nCOPY tree /\n\
         ENV V=v\nCOPY <<A <<'B' /link/\n\"$V\"\nA\n$V\nB\n",
        base.reference()
    );
    project.build(&project.dockerfile(&text)).await.unwrap();
    let listed = project
        .show("cd /out; find . ! -type d | sort; readlink sh; ls /tmp /real; cat /tmp/alias /link/[AB]")
        .await;
    assert_eq!(
        listed,
        "./.wh.a ./logs/keep ./sh ./x/y /bin/sh /real: A B z /tmp: a.txt alias a.txt \"v\" $V"
    );
    assert_eq!(
        project.show("stat -c %a /tmp /new /new/name /out/x/y; readlink /link").await,
        "1777 755 750 644 /real"
    );
}

#[tokio::test]
async fn add_unpacks_a_tar_and_keeps_it_in_its_folder() {
    let Some(project) = Project::new().await else { return };
    let tar = Layer::new().folder("./").file("./d/.wh.f", "one ").hard_link("./g", "./d/.wh.f").into_tar();
    let compress = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    project.write("plain", &tar).write("a.tar.zst", compress(&tar)).write("text.zst", compress(b"text"));
    let text = "FROM BUSYBOX\nADD plain /a\nADD a.tar.zst text.zst /b/\nCOPY plain /c/\n";
    project.build(&project.dockerfile(text)).await.unwrap();
    assert_eq!(
        project.show("cat /a/g /b/d/.wh.f; ls /b /c; stat -c %h /a/g").await,
        "one one /b: d g text.zst /c: plain 2"
    );

    project.write("up.tar", Layer::new().file("../../canary", "").into_tar()).write("cut.tar", &tar[..1026]);
    assert_has(
        &project.refusal("FROM scratch\nADD up.tar /a/").await,
        &["line 2: cannot unpack \"up.tar\"", "\"..\""],
    );
    assert_has(
        &project.refusal("FROM scratch\nADD cut.tar /a/").await,
        &["line 2: cannot unpack \"cut.tar\"", "middle"],
    );
}

#[tokio::test]
async fn stages_copy_from_each_other_and_from_images() {
    let Some(project) = Project::new().await else { return };
    let text = "FROM BUSYBOX AS tools\nRUN mkdir /o && echo made >/o/a && ln /o/a /o/b && ln -s /o /l\n\
                FROM BUSYBOX AS unused\nRUN false\n\
                FROM scratch\nCOPY --from=BUSYBOX /bin /bin\nCOPY --from=tools /l/ /got\nCOPY --from=0 l/a* /one\n";
    let build = project.dockerfile(text);
    project.build(&build).await.unwrap();
    assert_eq!(project.show("cat /got/b /one; stat -c %h /got/a; ! ls /o").await, "made made 2");
    project.build(&build.target("tools")).await.unwrap();
    assert_eq!((project.lines_run(), &*project.show("cat /o/a").await), (vec![], "made"));
    project
        .build(&project.dockerfile(&format!("FROM {0}\nCOPY --from={0} /o/a /again", project.tag)))
        .await
        .unwrap();
    assert_eq!(project.show("cat /again /o/b").await, "made made");
    let refusal = project.refusal("FROM BUSYBOX\nCOPY --from=BUSYBOX /etc/hosts /").await;
    assert_has(&refusal, &["line 2: \"etc/hosts\" is not in what --from names"]);
    let refusal = project.refusal("FROM BUSYBOX\nCOPY --from=BUSYBOX /bin /etc/passwd/").await;
    assert_has(&refusal, &["line 2: cannot make the folder \"/etc/passwd\""]);
}

#[tokio::test]
async fn a_change_reruns_only_the_steps_from_there() {
    let Some(project) = Project::new().await else { return };
    let text = format!("FROM BUSYBOX\nRUN {RANDOM} >/id\nCOPY a* /\nARG V\nRUN echo $V >/v\n");
    let build = project.write("a", "1").dockerfile(&text);
    let mut last = project.build(&build).await.unwrap();
    let mut expect = async |build: &Build, lines: &[usize]| {
        let image = project.build(build).await.unwrap();
        assert_eq!((&project.lines_run()[..], image.digest == last.digest), (lines, lines.is_empty()));
        last = image;
    };
    project.write("a", "1").write("other", "");
    expect(&build, &[]).await;
    expect(&build.clone().arg("V", "1"), &[5]).await;
    project.write("a", "2");
    expect(&build, &[3, 5]).await;
    fs::set_permissions(project.path("a"), Permissions::from_mode(0o755)).unwrap();
    expect(&build, &[3, 5]).await;
    expect(&build.clone().no_cache(true), &[2, 3, 5]).await;
    expect(&build, &[]).await;
}

#[tokio::test]
async fn builds_at_once_run_each_shared_step_once() {
    let Some(project) = Project::new().await else { return };
    let build = project.dockerfile(&format!(
        "FROM BUSYBOX\nRUN {RANDOM} >/id\nARG V\nRUN echo $V >/v\nCOPY --from=BUSYBOX /etc /e"
    ));
    let (images, builds) =
        (project.stockade.images(), ["1", "1", "2"].map(|value| build.clone().arg("V", value)));
    let [first, same, other] = builds.each_ref().map(|build| images.build(&project.policy, build));
    let (first, same, other) = tokio::try_join!(first, same, other).unwrap();
    assert!(first == same && first.digest != other.digest);
    let mut lines = project.lines_run();
    lines.sort_unstable();
    assert_eq!(lines, [2, 4, 4, 5, 5]);
}

#[tokio::test]
async fn a_failed_or_dropped_build_leaves_the_tag_as_it_was() {
    let Some(mut project) = Project::new().await else { return };
    let before = project.build(&project.dockerfile("FROM BUSYBOX\nENV A=old")).await.unwrap();
    let refusal = project.refusal("FROM BUSYBOX\nENV A=new\nRUN exit 3").await;
    assert_eq!(refusal, "Dockerfile: line 3: RUN exited with status 3");
    let build = project.dockerfile("FROM BUSYBOX\nRUN echo started; sleep 600");
    tokio::select! {
        built = project.build(&build) => panic!("{built:?}"),
        () = support::until("the step runs", || project.output() == "started\n") => {}
    }
    // The same step is free to run again.
    project.policy = project.policy.limits(Limits::new().set("timeout", "100ms").unwrap());
    assert_has(
        &project.build(&build).await.unwrap_err().to_string(),
        &["line 2: RUN", "timed out after 100ms", "--timeout"],
    );
    assert!(project.stockade.images().list().await.unwrap().contains(&before));
    assert_eq!(project.show("echo $A").await, "old");
}

#[tokio::test]
async fn the_context_gives_nothing_from_outside_it_or_past_its_limits() {
    let Some(project) = Project::new().await else { return };
    project
        .write("secret", "")
        .write("../canary", "FROM scratch\n")
        .write(".dockerignore", "secret")
        .write("d/f", "");
    for (link, target) in [
        ("absolute", project.path("../canary")),
        ("up", "..".into()),
        ("shown", "secret".into()),
        ("loop", "loop".into()),
    ] {
        symlink(target, project.path(link)).unwrap();
    }
    assert!(std::process::Command::new("mkfifo").arg(project.path("fifo")).status().unwrap().success());
    fs::File::create(project.path("huge")).unwrap().set_len(33 << 30).unwrap();
    let server = HttpServer::start(|_, stream| respond(stream, 200, &[], ""));
    for (source, cause) in [
        ("absolute", "is not in the context"),
        ("../canary", "is not in the context"),
        ("up/canary", "is not in the context"),
        ("shown", "\"secret\" is left out by .dockerignore"),
        ("loop", "symbolic links"),
        ("fifo", "it is a FIFO"),
        ("huge", "over the image cache's 32GiB"),
        (&format!("http://{}/a", server.address), "a URL is not supported"),
    ] {
        assert_has(
            &project.refusal(&format!("FROM BUSYBOX\nRUN true\nADD {source} /")).await,
            &["Dockerfile: line 3: ", cause],
        );
        assert_eq!((project.lines_run(), server.connections()), (vec![], 0));
    }
    assert_has(
        &project.refusal("FROM BUSYBOX\nCOPY d/f d/f /new").await,
        &["line 2", "End the destination with a /"],
    );
    assert_has(
        &project.refusal("FROM BUSYBOX\nCOPY <<bin /\nbin").await,
        &["line 2", "would replace the folder \"/bin\""],
    );
    assert_has(&project.refusal("FROM BUSYBOX\nCOPY --chown=who d /").await, &["line 2", "no user \"who\""]);
    assert_has(&project.refusal(&"#".repeat(300_000)).await, &["Dockerfile: ", "256 KiB"]);

    let changing = project.path("d/f");
    let build =
        project.dockerfile("FROM scratch\nCOPY d /").on_event(move |_| fs::write(&changing, "new").unwrap());
    assert_has(&project.build(&build).await.unwrap_err().to_string(), &["line 2: its files changed"]);
    fs::remove_file(project.path("Dockerfile")).unwrap();
    symlink("../canary", project.path("Dockerfile")).unwrap();
    assert_eq!(project.build(&build).await.unwrap_err().code(), ErrorCode::NotFound);
    assert_eq!(project.build(&Build::new(project.path(""), "oci:a")).await.unwrap_err().field(), Some("tag"));
}

#[tokio::test]
async fn a_step_that_went_without_a_host_runs_again_once_that_is_allowed() {
    let Some(mut project) = Project::new().await else { return };
    let server = HttpServer::start(|_, stream| respond(stream, 200, &[], "fetched"));
    let build = project
        .dockerfile(&format!("FROM BUSYBOX\nRUN no_proxy= wget -O /got http://{}/ || true", server.address));
    project.build(&build).await.unwrap();
    assert!(
        matches!(project.events.lock().unwrap().last(), Some(BuildEvent::Note(note)) if note.key == Some("network"))
    );
    project.build(&build).await.unwrap();
    assert_eq!((project.lines_run(), server.connections()), (vec![], 0));
    project.policy = project.policy.allow_host(server.address.to_string());
    project.build(&build).await.unwrap();
    project.policy = Policy::default();
    project.build(&build).await.unwrap();
    assert_eq!((&*project.show("cat /got").await, server.connections()), ("fetched", 1));
}

const USERS: &str = "FROM BUSYBOX\nRUN echo app:x:500:600::/srv:/bin/sh >>/etc/passwd\nCOPY --chown=app a /srv/new/\n\
                     USER app\nWORKDIR /work\nRUN echo $(id -u) $HOME >who && touch /srv/new/b\n";

#[tokio::test]
async fn files_belong_to_the_user_who_made_them() {
    if !is_root() {
        return support::skip("a second user needs root on the host");
    }
    let Some(project) = Project::new().await else { return };
    project
        .build(&project.write("a", "").dockerfile(&format!("{USERS}COPY --chown=7 a ./\nCOPY a root")))
        .await
        .unwrap();
    let shown = project.show("id -u; cat who; stat -c %u:%g /srv/new/a . who a root").await;
    assert_eq!(shown, "500 500 /srv 500:600 500:600 500:600 7:7 0:0");
    assert_has(
        &project.refusal(&format!("{USERS}RUN touch /etc/x")).await,
        &["line 7: RUN exited with status 1"],
    );
    assert_has(&project.refusal("FROM BUSYBOX\nUSER who\nRUN true").await, &["line 3", "no user \"who\""]);
}

#[tokio::test]
async fn an_ordinary_user_builds_with_the_command() {
    let Some(project) = Project::new().await else { return };
    let Some(cgroup) = Cgroup::new() else { return };
    let caller = Caller::unprivileged(&cgroup);
    project
        .write("a", "")
        .write("other.txt", USERS.replace("BUSYBOX", &project.base) + "ARG V\nRUN printf $V | tee v");
    let mut build = project.command(&caller, "image build");
    build.args(["--json", "--build-arg", "V", "--file"]).arg(project.path("other.txt")).env("V", "given");
    let (status, stdout, stderr) = finish(&mut build);
    assert!(
        status == 0 && stderr.ends_with("stockade: line 8: RUN printf $V | tee v\ngiven\n"),
        "{stdout}{stderr}"
    );
    assert_eq!(serde_json::from_str::<Value>(&stdout).unwrap()["name"], project.tag);
    let (_, again, stderr) = finish(&mut build);
    assert_eq!((again, stderr.matches("(cached)").count()), (stdout, 5));
    let shown =
        finish(project.command(&caller, "exec").args(["--image", &project.tag, "--", "cat", "who", "v"]));
    assert_eq!(shown, (0, "500 /srv\ngiven".into(), String::new()));
}

#[tokio::test]
async fn the_command_names_the_line_and_the_flag_when_it_fails_or_is_cancelled() {
    let Some(project) = Project::new().await else { return };
    let server = HttpServer::start(|_, stream| respond(stream, 200, &[], "fetched\n"));
    let _ = project.dockerfile(&format!(
        "FROM BUSYBOX\nRUN no_proxy= wget -qO- http://{}/ && sleep 600",
        server.address
    ));
    let mut command = project.command(&Caller::new(), "image build");
    let (status, _, stderr) = finish(&mut command);
    assert_eq!((status, server.connections()), (125, 0));
    assert_has(
        stderr.lines().last().unwrap(),
        &["Dockerfile: line 2: RUN exited", &format!("--allow-host {}", server.address)],
    );

    let mut child =
        command.args(["--allow-host", &server.address.to_string()]).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line == "fetched"));
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(Vec::from_iter(lines), ["stockade: the build was cancelled at line 2"]);
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[tokio::test]
#[ignore = "slow: scripts/test-release runs it"]
async fn release_tier_a_task_installs_packages_and_makes_a_repository() {
    let Some(mut project) = Project::new().await else { return };
    project.policy = project.policy.read_at(images::repo().unwrap(), "/repo");
    project.write("setup.sh", "git init -q /testbed\ncd /testbed\ngit -c user.name=a -c user.email=a commit -qm first --allow-empty");
    let text = format!(
        "FROM {}\nARG DEBIAN_FRONTEND=noninteractive\nRUN apt-get update && apt-get install -y tmux\n\
         RUN adduser --disabled-password --gecos '' app\nCOPY setup.sh /bin/\nRUN bash -e /usr/bin/setup.sh\n\
         USER app\nRUN python3 - <<END\nopen('$HOME/made', 'w')\nEND\nUSER root\nWORKDIR /testbed/",
        images::debian("python").unwrap()
    );
    project.build(&project.dockerfile(&text)).await.unwrap();
    assert_eq!(
        project.show("tmux -V | cut -c-4; git log --format=%s; ls /home/app; ! ls /repo").await,
        "tmux first made"
    );
}
