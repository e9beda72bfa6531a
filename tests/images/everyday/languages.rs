//! Finding languages in an image, and running programs with them.

use stockade::{Command, ErrorCode, Language, Policy, Program, Sandbox};
use tar::EntryType;

use super::*;
use crate::images;

fn shout_image(home: &str, layer: Layer) -> Option<Image> {
    let env =
        ["PATH=/bin".into(), format!("SHOUT_HOME={home}"), "SHOUT_MODE=own".into(), "SHOUT_PATH=/opt".into()];
    Some(Image::from_busybox()?.layer(layer).config("Env", env.to_vec()))
}

async fn names(sandbox: &Sandbox) -> Vec<&str> {
    sandbox.languages().await.unwrap().into_iter().map(Language::name).collect()
}

#[tokio::test]
async fn a_language_that_the_host_lacks_is_found_by_the_images_own_variables() {
    let layer = shout_at(shout_at(Layer::new(), "opt/shout/9", 2), "opt/shout/10", 2);
    let Some(image) = shout_image("/opt/shout", layer) else { return };
    let (layout, stockade) = (image.config("WorkingDir", "/app").build(), with_shout(builder()).await);
    assert!(stockade.language("shout").unwrap().locate().is_err());
    let program = Program::new("shout", r#"echo "$@"; echo $PWD $PATH $SHOUT_ROOT $SHOUT_MODE $SHOUT_PATH"#);
    let (bin, runtime) = ("/opt/shout/10/bin", "/opt/shout/10/bin/../runtime-10");
    let expected =
        format!("{bin}/shoutc {runtime}/b.so {runtime}/a.so\n/app {bin}:/bin {bin} own /app/lib:/opt\n");
    for policy in both_modes(of(&layout)) {
        let at_once =
            tokio::join!(run(&stockade, &policy, program.clone()), run(&stockade, &policy, program.clone()));
        assert_eq!(at_once, (expected.clone(), expected.clone()));
        assert_eq!(stdout(stockade.sandbox(&policy).await.unwrap().exec(program.clone()).await), expected);
    }
    let elsewhere = stockade.run(&of(&layout).env("SHOUT_HOME", "/none"), program).await.unwrap_err();
    assert_has(elsewhere.cause(), &["found no shoutc"]);
}

#[tokio::test]
async fn a_language_that_the_image_lacks_is_an_error_about_the_image() {
    let Some(image) = shout_image("/opt", shout_at(Layer::new(), "opt/old", 1)) else { return };
    let (layout, stockade) = (image.build(), with_shout(builder()).await);
    let sandbox = stockade.sandbox(&of(&layout)).await.unwrap();
    for (error, why) in [
        (stockade.run(&of(&layout), Program::new("python", "1")).await.unwrap_err(), "found no python3"),
        (sandbox.interpreter().run("1").await.unwrap_err(), "found no python3"),
        (sandbox.exec(Program::new("shout", "")).await.unwrap_err(), "older than version 2"),
    ] {
        assert_eq!(error.code(), ErrorCode::LanguageUnavailable);
        assert_has(&error.to_string(), &["in the image", why, "Use an image that has it"]);
        // A service passes the error on, and the name can be a host path.
        assert!(!error.to_string().contains(&layout.reference()), "{error}");
    }
}

#[tokio::test]
async fn a_sandbox_finds_what_was_installed_in_it_and_no_other_does() {
    let Some(image) = shout_image("/opt", shout_at(shout_at(Layer::new(), "opt/1", 2), "spare", 2)) else {
        return;
    };
    let (layout, stockade) = (image.build(), with_shout(builder()).await);
    let (policy, which) = (of(&layout), || Program::new("shout", "echo $1"));
    let sandbox = stockade.sandbox(&policy).await.unwrap();
    sh(&sandbox, "rm -r /opt/1").await;
    assert_eq!(names(&sandbox).await, [""; 0]);
    sh(&sandbox, "cp -r /spare /opt/2").await;
    assert_eq!(names(&sandbox).await, ["shout"]);
    assert_eq!(stdout(sandbox.exec(which()).await), "/opt/2/bin/shoutc\n");

    // A one-shot sandbox in which a command has run must not answer for later runs either.
    let one_shot = stockade.sandbox_for(&policy, &Command::new("true").into()).await.unwrap();
    sh(&one_shot, "cp -r /spare /opt/3").await;
    assert_eq!(stdout(one_shot.exec(which()).await), "/opt/3/bin/shoutc\n");
    assert_eq!(run(&stockade, &policy, which()).await, "/opt/1/bin/shoutc\n");

    // That run's answer is kept: a one-shot sandbox is no longer asked, and a long-lived one still is.
    assert_eq!(stdout(one_shot.exec(which()).await), "/opt/1/bin/shoutc\n");
    assert_eq!(stdout(sandbox.exec(which()).await), "/opt/2/bin/shoutc\n");
}

#[tokio::test]
async fn no_answer_is_kept_where_a_guest_can_write_to_a_mount() {
    let Some(image) = shout_image("/opt", shout_at(Layer::new(), "spare", 2).folder("opt")) else { return };
    let (layout, stockade, folder) = (image.build(), with_shout(builder()).await, support::public_folder());
    let policy = of(&layout).write_at(folder.path(), "/opt");
    for version in 1..3 {
        run(&stockade, &policy, Command::shell(format!("cp -r /spare /opt/{version}"))).await;
        assert_eq!(
            run(&stockade, &policy, Program::new("shout", "echo $1")).await,
            format!("/opt/{version}/bin/shoutc\n")
        );
    }
}

#[tokio::test]
async fn a_search_ends_whatever_the_image_has() {
    let loops = (0..40).fold(Layer::new(), |layer, name| layer.symlink(&format!("loop/{name}"), "."));
    let long = "x".repeat(240);
    let many = (0..1200).fold(shout_at(Layer::new(), "opt/1", 2), |layer, name| {
        layer.file(&format!("opt/1/runtime-10/{long}{name}.so"), "")
    });
    let fifo = shout_at(Layer::new(), "opt/1", 2).entry(EntryType::Fifo, "opt/1/version", 0o644, "");
    let endless = shout_at(Layer::new(), "opt/1", 2).symlink("opt/1/version", "/dev/zero");
    let stockade = with_shout(builder()).await;
    for (home, layer, why) in [
        ("/loop/*/*/*/*/*/*/*/*", loops, "gave up at its limit of 20000 names"),
        ("/opt", many, "exceed 256 KiB"),
        ("/opt", fifo, "older than version 2"),
        ("/opt", endless, "older than version 2"),
    ] {
        let Some(layout) = shout_image(home, layer.symlink("bin/bash", "sh")).map(Image::build) else {
            return;
        };
        let sandbox = stockade.sandbox(&of(&layout)).await.unwrap();
        assert_has(sandbox.exec(Program::new("shout", "")).await.unwrap_err().cause(), &[why]);
        assert_eq!(names(&sandbox).await, ["bash"]);
    }
}

#[tokio::test]
async fn a_program_is_compiled_and_run_as_the_user_that_it_names() {
    if !support::is_root() {
        return support::skip("other users take host root");
    }
    let Some(layout) = shout_image("/opt", shout_at(Layer::new(), "opt/1", 2)).map(Image::build) else {
        return;
    };
    let stockade = with_shout(builder()).await;
    for (default, named) in [("root", "nobody"), ("nobody", "root")] {
        let policy = of(&layout).allow_root(true).user(default);
        let program = Program::new("shout", "echo $compiler $(id -un) $USER").user(named);
        let expected = format!("{named} {named} {named}\n");
        assert_eq!(run(&stockade, &policy, program.clone()).await, expected);
        let sandbox = stockade.sandbox(&policy).await.unwrap();
        assert_eq!(stdout(sandbox.exec(program.clone()).await), expected);
        assert_eq!(sh(&sandbox, "ls /run/stockade").await, "");
        let unknown = sandbox.exec(program.user("absent")).await.unwrap_err();
        assert_has(unknown.cause(), &["no user \"absent\""]);
    }
    let refused = stockade.run(&of(&layout), Program::new("shout", "").user("nobody")).await.unwrap_err();
    assert_has(&refused.to_string(), &["only one user", "allow_root"]);
}

#[tokio::test]
async fn a_program_imports_from_the_workdir_and_replaces_nothing_in_it() {
    let Some(layout) = project() else { return };
    let stockade = stockade().await;
    let program = Program::new(
        "python",
        "import own, more; print(own.NAME, more.NAME, open('main.py').read(), end='')",
    );
    for policy in both_modes(of(&layout)) {
        assert_eq!(run(&stockade, &policy, program.clone()).await, "own more kept\n");
        assert_eq!(
            stdout(stockade.sandbox(&policy).await.unwrap().exec(program.clone()).await),
            "own more kept\n"
        );
    }
}

#[tokio::test]
async fn a_shell_command_takes_the_images_bash_or_else_its_sh() {
    let (Some(busybox), Some(debian)) = (images::busybox(), images::debian("base")) else { return };
    let (stockade, line) = (stockade().await, || Command::shell("echo $0"));
    assert_eq!(run(&stockade, &Policy::default().image(&busybox), line()).await, "/bin/sh\n");
    assert_eq!(run(&stockade, &Policy::default().image(debian), line()).await, "/bin/bash\n");

    let sandbox = stockade.sandbox(&Policy::default().image(&busybox)).await.unwrap();
    let error = sandbox.shell().run("true").await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::ProgramNotFound);
    assert_eq!(error.cause(), "the lasting shell needs Bash, which the image does not have");
    sh(&sandbox, "rm /bin/sh").await;
    assert_has(sandbox.exec(line()).await.unwrap_err().cause(), &["\"/bin/sh\": not found"]);
}
