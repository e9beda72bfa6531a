//! Turning instructions into the steps that make layers, with every variable applied.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::expand::Variables;
use super::parse::{Argument, CommandLine, CopyArguments, InstructionKind, check_local};
use super::stages::{Base, Stages};
use super::{at_line, unsupported};
use crate::error::excerpt;
use crate::fs::paths;
use crate::image::ImageConfig;
use crate::policy::image::check_user;
use crate::policy::strings::check_variable;
use crate::wire::copy::CopyTarget;
use crate::{Error, Result};

/// What Docker gives an image that has none.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SHELL: [&str; 2] = ["/bin/sh", "-c"];

#[derive(Debug)]
pub(crate) struct StageSteps {
    /// Its place in the file.
    pub index: usize,
    pub base: Base,
    pub steps: Vec<Step>,
    pub config: ImageConfig,
}

/// An instruction that makes a layer.
#[derive(Debug)]
pub(crate) struct Step {
    pub line: usize,
    pub text: String,
    pub action: Action,
}

#[derive(Debug)]
pub(crate) enum Action {
    Run(RunStep),
    Copy(CopyStep),
}

#[derive(Debug, Serialize)]
pub(crate) struct RunStep {
    /// Not empty.
    pub argv: Vec<String>,
    /// To be saved as a file, whose path is then the last argument.
    pub script: Option<String>,
    pub variables: Variables,
    /// Empty for root.
    pub user: String,
    /// Empty if no `WORKDIR` has set it.
    pub working_dir: String,
}

#[derive(Debug, Default)]
pub(crate) struct CopyStep {
    /// `None` is the context.
    pub from: Option<Base>,
    pub patterns: Vec<String>,
    /// The names and contents of here-documents.
    pub texts: Vec<(String, String)>,
    pub target: CopyTarget,
}

/// What one stage hands on to the next instruction, and to a stage that starts from it.
#[derive(Clone, Default)]
struct State {
    config: ImageConfig,
    /// The `ARG`s, and over them the `ENV`s.
    variables: Variables,
    has_own_cmd: bool,
}

impl Stages<'_> {
    /// The needed stages in order, with the target last. `config_of` is asked for some of `images`.
    pub fn steps(&self, config_of: impl Fn(&str) -> ImageConfig) -> Result<Vec<StageSteps>> {
        let (mut states, mut stages) = (BTreeMap::<usize, State>::new(), Vec::new());
        for (&index, base) in &self.needed {
            let mut state = match base {
                Base::Scratch => State::new(ImageConfig::default()),
                Base::Image(name) => State::new(config_of(name)),
                Base::Stage(other) => State { has_own_cmd: false, ..states[other].clone() },
            };
            self.spend_on(&state.variables).map_err(at_line(self.file.stages[index].line))?;
            let mut steps = Vec::new();
            for instruction in &self.file.stages[index].instructions {
                let action = self.apply(&instruction.kind, &mut state, index);
                let action = action.and_then(|action| state.config.check().map(|()| action));
                let (line, text) = (instruction.line, instruction.text.clone());
                steps.extend(action.map_err(at_line(line))?.map(|action| Step { line, text, action }));
            }
            stages.push(StageSteps { index, base: base.clone(), steps, config: state.config.clone() });
            states.insert(index, state);
        }
        Ok(stages)
    }

    fn apply(&self, kind: &InstructionKind, state: &mut State, index: usize) -> Result<Option<Action>> {
        let word = |text| self.expander.word(text, &state.variables);
        match kind {
            InstructionKind::Run(line) => return self.run(state, state.argv(line), None).map(Some),
            InstructionKind::RunScript(script) => {
                return self.run(state, interpreter(script)?, Some(script)).map(Some);
            }
            InstructionKind::Copy(copy) => return self.copy(copy, state, index).map(Action::Copy).map(Some),
            InstructionKind::Workdir(folder) => {
                return state.enter(&word(folder)?).map(Action::Copy).map(Some);
            }
            InstructionKind::Env(pairs) => {
                // Each sees the variables as they were before the instruction.
                let pairs = pairs.iter().map(|(name, value)| Ok((word(name)?, word(value)?)));
                for (name, value) in pairs.collect::<Result<Vec<_>>>()? {
                    state.set(name, value)?;
                }
            }
            InstructionKind::Arg(arguments) => arguments.iter().try_for_each(|it| self.declare(it, state))?,
            InstructionKind::User(user) => state.config.user = word(user).and_then(checked_user)?,
            InstructionKind::Shell(shell) => state.config.shell.clone_from(shell),
            InstructionKind::Cmd(line) => (state.config.cmd, state.has_own_cmd) = (state.argv(line), true),
            InstructionKind::Entrypoint(line) => {
                state.config.entrypoint = state.argv(line);
                // The base's CMD was meant for another program.
                state.config.cmd.retain(|_| state.has_own_cmd);
            }
            InstructionKind::NoEffect => {}
        }
        Ok(None)
    }

    fn declare(&self, Argument { name, default }: &Argument, state: &mut State) -> Result<()> {
        let value = match (self.given.get(name), default) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(default)) => Some(self.expander.word(default, &state.variables)?),
            (None, None) => self.global.get(name).cloned(),
        };
        if let Some(value) = value.filter(|_| state.config.env.iter().all(|(other, _)| other != name)) {
            check_variable(name.as_ref(), value.as_ref())?;
            self.expander.spend(value.len())?;
            state.variables.insert(name.clone(), value);
        }
        Ok(())
    }

    fn run(&self, state: &State, argv: Vec<String>, script: Option<&String>) -> Result<Action> {
        self.spend_on(&state.variables)?;
        self.expander.spend(argv.iter().map(|word| word.len() + size_of::<String>()).sum())?;
        let ImageConfig { user, working_dir, .. } = state.config.clone();
        let variables = state.variables.clone();
        Ok(Action::Run(RunStep { argv, script: script.cloned(), variables, user, working_dir }))
    }

    /// For one more copy of them.
    fn spend_on(&self, variables: &Variables) -> Result<()> {
        let size = |(name, value): (&String, &String)| name.len() + value.len() + 2 * size_of::<String>();
        self.expander.spend(variables.iter().map(size).sum())
    }

    fn copy(&self, copy: &CopyArguments, state: &State, index: usize) -> Result<CopyStep> {
        let word = |text: &String| self.expander.word(text, &state.variables);
        let flag = |value: &Option<String>| {
            value.as_ref().map(word).transpose().map(|it| it.filter(|it| !it.is_empty()))
        };
        let patterns = copy.sources.iter().map(word).collect::<Result<Vec<_>>>()?;
        for pattern in &patterns {
            check_local(pattern, copy.is_add).and(paths::check_limits(pattern.as_ref()))?;
        }
        let mut texts = Vec::new();
        for heredoc in &copy.heredocs {
            let text = heredoc.content();
            let text =
                if heredoc.is_quoted { text } else { self.expander.heredoc(&text, &state.variables)? };
            texts.push((heredoc.name.clone(), text));
        }
        let destination = word(&copy.destination)?;
        let target = CopyTarget {
            path: state.absolute(&destination)?,
            is_folder: matches!(destination.rsplit('/').next(), Some("" | "." | "..")),
            owner: flag(&copy.chown)?.map(checked_user).transpose()?.map(with_group),
            mode: flag(&copy.chmod)?.map(|mode| octal(&mode)).transpose()?,
            unpacks: copy.is_add,
        };
        let from = copy.from.as_ref().map(|from| self.source_of(from, index)).transpose()?;
        Ok(CopyStep { from, patterns, texts, target })
    }
}

impl State {
    fn new(mut config: ImageConfig) -> Self {
        if config.env.iter().all(|(name, _)| name != "PATH") {
            config.env.push(("PATH".into(), PATH.into()));
        }
        Self { variables: config.env.iter().cloned().collect(), config, has_own_cmd: false }
    }

    fn set(&mut self, name: String, value: String) -> Result<()> {
        check_variable(name.as_ref(), value.as_ref())?;
        self.config.env.retain(|(other, _)| *other != name);
        self.config.env.push((name.clone(), value.clone()));
        self.variables.insert(name, value);
        self.config.check()
    }

    fn argv(&self, line: &CommandLine) -> Vec<String> {
        match line {
            CommandLine::Exec(words) => words.clone(),
            CommandLine::Shell(text) if self.config.shell.is_empty() => {
                SHELL.into_iter().chain([&**text]).map(Into::into).collect()
            }
            CommandLine::Shell(text) => self.config.shell.iter().chain([text]).cloned().collect(),
        }
    }

    /// `WORKDIR` makes its folder as a `COPY` of nothing would, for the current user.
    fn enter(&mut self, folder: &str) -> Result<CopyStep> {
        self.config.working_dir = self.absolute(folder)?;
        let owner = Some(self.config.user.clone()).filter(|user| !user.is_empty());
        let target = CopyTarget {
            path: self.config.working_dir.clone(),
            is_folder: true,
            owner,
            ..CopyTarget::default()
        };
        Ok(CopyStep { target, ..CopyStep::default() })
    }

    fn absolute(&self, path: &str) -> Result<String> {
        let path = Path::new("/").join(paths::within_root(&Path::new(&self.config.working_dir).join(path)));
        paths::check_limits(&path).map(|()| path.to_string_lossy().into())
    }
}

fn checked_user(user: String) -> Result<String> {
    check_user(&user).map(|()| user).map_err(|error| Error::request(error.cause()))
}

/// For `--chown`, a lone number is the group too.
fn with_group(owner: String) -> String {
    if owner.parse::<u32>().is_ok() { format!("{owner}:{owner}") } else { owner }
}

fn octal(mode: &str) -> Result<u32> {
    let number =
        u32::from_str_radix(mode, 8).ok().filter(|number| *number <= 0o7777 && !mode.starts_with('+'));
    number.ok_or_else(|| {
        unsupported(format_args!("--chmod={}", excerpt(mode)))
            .with_hint("Give the mode in octal, such as 755")
    })
}

/// The words of a `#!` line, as the kernel splits them.
fn interpreter(script: &str) -> Result<Vec<String>> {
    let line = script.lines().next().unwrap_or_default().trim_start_matches("#!").trim();
    if line.is_empty() {
        return Err(Error::request("the #! line names no program"));
    }
    Ok(line.splitn(2, [' ', '\t']).map(|word| word.trim().into()).collect())
}
