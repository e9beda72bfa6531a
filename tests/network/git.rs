//! A manifest's remote repository.

use stockade::{Command, ErrorCode, Manifest};

use crate::*;

/// `/r.git`, whose `file` is `one` at the tag `v1` and then `two`.
pub const REPOSITORY: &str = "
    export GIT_CONFIG_GLOBAL=/dev/null; commit() { git add file; git -c user.name=t -c user.email=t@test commit -qm $1; }
    git init -q -b main work; cd work; echo one > file; commit one; git tag v1; echo two > file; commit two
    git clone -q --bare . ../r.git; git -C ../r.git update-server-info";

#[tokio::test]
async fn a_remote_repository_is_cloned_in_the_sandbox() {
    let server = Server::http(REPOSITORY);
    let (url, sandbox) =
        (format!("{}/r.git", server.url), support::stockade().await.sandbox(&server.policy()).await.unwrap());
    let manifest =
        Manifest::new().git(&url, "a").git_revision(&url, "b", "v1").git_revision(&url, "c", "main~");
    sandbox.seed(&manifest).await.unwrap();
    let look = "cat a/file b/file c/file; ls /run/stockade; cd a; git pull -q && git remote get-url origin";
    assert_says(&sandbox.exec(Command::shell(look)).await.unwrap(), &format!("two\none\none\n{url}\n"));
    let error = sandbox.seed(&Manifest::new().git(url + "x", "d")).await.unwrap_err();
    assert!(error.to_string().contains("not found"), "{error}");
}

#[tokio::test]
async fn a_remote_that_is_not_allowed_is_named_and_sees_no_connection() {
    let (allowed, other, stockade) = (Server::http(""), Server::http(REPOSITORY), support::stockade().await);
    let (url, moved) = (format!("{}/r.git", other.url), format!("{}/to/{}/r.git", allowed.url, other.url));
    for (policy, url) in [(Policy::default(), &url), (allowed.policy(), &url), (allowed.policy(), &moved)] {
        let sandbox = stockade.sandbox(&policy).await.unwrap();
        let error = sandbox.seed(&Manifest::new().git(url, "a")).await.unwrap_err();
        assert_eq!(error.code(), ErrorCode::PermissionDenied, "{error}");
        assert!(error.to_string().ends_with(&format!("--allow-host {}", other.host)), "{error}");
    }
    assert_eq!(other.connections(), 0);
}

#[tokio::test]
async fn a_url_carries_no_option_and_no_password() {
    let server = Server::http("");
    let sandbox = support::stockade().await.sandbox(&server.policy()).await.unwrap();
    for url in [
        "http://me:hunter2@HOST/r",
        "http://HOST/r?hunter2",
        "http://HOST/r --bare",
        "-c=http://HOST/r",
        "git://HOST/r",
    ] {
        let error =
            sandbox.seed(&Manifest::new().git(url.replace("HOST", &server.host), "a")).await.unwrap_err();
        assert!(
            error.code() == ErrorCode::InvalidRequest && !error.to_string().contains("hunter2"),
            "{error}"
        );
    }
    assert_eq!(server.connections(), 0);
}
