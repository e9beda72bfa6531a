//! The versions of the host's toolchains. Each is asked in a sandbox, since none runs on the host.

use std::pin::Pin;

use super::job::Job;
use crate::task::TaskKind;
use crate::{Command, Error, ErrorCode, Language, Policy, Result, Stockade};

impl Stockade {
    /// The version of a language's toolchain, which is run in a sandbox to find out.
    pub async fn language_version(&self, name: &str) -> Result<String> {
        self.learn_versions(&Policy::default(), name).await?;
        self.ask_version(self.registry().named(name)?).await
    }

    /// As [`learn_versions`](Self::learn_versions), for the language that a program names.
    pub(super) async fn learn_versions_for(&self, policy: &Policy, job: &Job) -> Result<()> {
        match &job.task.kind {
            TaskKind::Program(source) => {
                self.learn_versions(policy, source.language.as_deref().unwrap_or_default()).await
            }
            TaskKind::Command(_) => Ok(()),
        }
    }

    /// Asks each toolchain among which a name such as `python@3.12` chooses, unless it has answered before.
    pub(super) async fn learn_versions(&self, policy: &Policy, name: &str) -> Result<()> {
        let Some((languages, _)) = self.registry().versions_for(name) else { return Ok(()) };
        if policy.has_image() {
            let names = Vec::from_iter(languages.iter().map(|language| language.name())).join(" or ");
            return Err(Error::new(ErrorCode::LanguageUnavailable, "the versions in an image are not known")
                .with_hint(format!("Ask for {names}")));
        }
        for language in languages.into_iter().filter(|language| language.is_version_unasked()) {
            match self.ask_version(language).await {
                // One that is missing or broken is not among the versions.
                Err(error) if error.code() != ErrorCode::LanguageUnavailable => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Boxed, because a job may wait for this, which runs a job.
    fn ask_version<'a>(
        &'a self,
        language: &'a Language,
    ) -> Pin<Box<dyn Future<Output = Result<String>> + Send + 'a>> {
        Box::pin(async move {
            let step = language.on_host()?.version_step();
            let (program, args) =
                step.argv.split_first().ok_or_else(|| Error::policy("the version command is empty"))?;
            let command =
                step.env.iter().fold(Command::new(program).args(args), |command, (k, v)| command.env(k, v));
            let sandbox =
                self.create(&self.engine.planner.spec(Policy::default(), &[language], None, true)?).await?;
            let out = sandbox.exec(command).await?;
            let text = format!("{}{}", out.stdout.text(), out.stderr.text());
            out.success().then(|| language.learn_version(&text)).flatten().ok_or_else(|| {
                let said: String = text.chars().take(300).collect();
                let why = format!("{} does not start in a sandbox: {said:?}", language.name());
                Error::new(ErrorCode::LanguageUnavailable, why)
            })
        })
    }
}
