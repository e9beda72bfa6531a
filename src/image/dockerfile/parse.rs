//! The instructions of a Dockerfile. Their words still have their quotes and variables.

use super::lines::{Heredoc, LineReader, LogicalLine, first_word, words};
use super::{at_line, unsupported};
use crate::error::{escape_controls, excerpt};
use crate::task::shorten;
use crate::{Error, Result};

const MAX_INSTRUCTIONS: usize = 2000;

#[derive(Debug)]
pub(crate) struct Dockerfile {
    pub(super) escape: char,
    /// The `ARG`s before the first `FROM`, each with its line.
    pub(super) arguments: Vec<(usize, Argument)>,
    pub(super) stages: Vec<Stage>,
}

#[derive(Debug)]
pub(super) struct Stage {
    pub line: usize,
    pub base: String,
    pub platform: Option<String>,
    /// In lower case.
    pub name: Option<String>,
    pub instructions: Vec<Instruction>,
}

#[derive(Debug)]
pub(super) struct Instruction {
    pub line: usize,
    /// Its start, to show.
    pub text: String,
    pub kind: InstructionKind,
}

#[derive(Debug)]
pub(super) struct Argument {
    pub name: String,
    pub default: Option<String>,
}

#[derive(Debug)]
pub(super) enum InstructionKind {
    Run(CommandLine),
    /// A `RUN` that is one here-document with a `#!` line.
    RunScript(String),
    Copy(CopyArguments),
    Env(Vec<(String, String)>),
    Arg(Vec<Argument>),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Cmd(CommandLine),
    Entrypoint(CommandLine),
    NoEffect,
}

#[derive(Debug)]
pub(super) enum CommandLine {
    Shell(String),
    Exec(Vec<String>),
}

/// Of `COPY` or `ADD`.
#[derive(Debug, Default)]
pub(super) struct CopyArguments {
    pub is_add: bool,
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
    pub sources: Vec<String>,
    pub heredocs: Vec<Heredoc>,
    pub destination: String,
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self> {
        let mut reader = LineReader::new(text)?;
        let mut file = Self { escape: reader.escape, arguments: Vec::new(), stages: Vec::new() };
        for _ in 0..=MAX_INSTRUCTIONS {
            match reader.next()? {
                Some(line) => file.add(&line).map_err(at_line(line.number))?,
                None if file.stages.is_empty() => return Err(no_from("it has no FROM")),
                None => return Ok(file),
            }
        }
        Err(Error::too_large(format!("it has more than {MAX_INSTRUCTIONS} instructions")))
    }

    pub(super) fn stage_named(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_ascii_lowercase());
        self.stages.iter().position(|stage| stage.name == name)
    }

    fn add(&mut self, line: &LogicalLine) -> Result<()> {
        if line.keyword == "FROM" {
            let stage = stage(line, self.escape)?;
            if let Some(name) = stage.name.as_ref().filter(|name| self.stage_named(name).is_some()) {
                return Err(Error::request(format!("an earlier stage is named {name} too")));
            }
            self.stages.push(stage);
            return Ok(());
        }
        match (self.stages.last_mut(), instruction(line, self.escape)?) {
            (Some(stage), kind) => {
                let words = Vec::from_iter([&*line.keyword].into_iter().chain(line.rest.split_whitespace()));
                let text = escape_controls(&shorten(&words.join(" ")));
                stage.instructions.push(Instruction { line: line.number, text, kind });
            }
            (None, InstructionKind::Arg(all)) => {
                self.arguments.extend(all.into_iter().map(|it| (line.number, it)))
            }
            (None, _) => return Err(no_from(&format!("{} comes before any FROM", line.keyword))),
        }
        Ok(())
    }
}

fn no_from(cause: &str) -> Error {
    Error::request(cause).with_hint("Start with FROM and the name of an image")
}

fn stage(line: &LogicalLine, escape: char) -> Result<Stage> {
    let ([platform], rest) = flags(line, ["platform"], escape)?;
    let (base, name) = match words(rest, escape)[..] {
        [base] => (base, None),
        [base, word, name] if word.eq_ignore_ascii_case("as") => (base, Some(name.to_ascii_lowercase())),
        _ => return Err(Error::request("FROM takes an image, and may end in AS NAME")),
    };
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    if !name.as_deref().is_none_or(is_name) {
        return Err(Error::request("a stage's name is a letter, and then letters, digits, . _ and -"));
    }
    Ok(Stage { line: line.number, base: base.into(), platform, name, instructions: Vec::new() })
}

fn instruction(line: &LogicalLine, escape: char) -> Result<InstructionKind> {
    let rest = || {
        let ([], rest) = flags(line, [], escape)?;
        if rest.is_empty() {
            Err(Error::request(format!("{} needs an argument", line.keyword)))
        } else {
            Ok(rest)
        }
    };
    Ok(match &*line.keyword {
        "RUN" => run(rest()?, &line.heredocs)?,
        "COPY" | "ADD" => InstructionKind::Copy(copy(line, escape)?),
        "ENV" => InstructionKind::Env(variables(rest()?, escape)?),
        "ARG" => {
            InstructionKind::Arg(words(rest()?, escape).into_iter().map(argument).collect::<Result<_>>()?)
        }
        "WORKDIR" => InstructionKind::Workdir(rest()?.into()),
        "USER" => InstructionKind::User(rest()?.into()),
        "SHELL" => InstructionKind::Shell(
            json(rest()?)
                .filter(|shell| !shell.is_empty())
                .ok_or_else(|| Error::request("SHELL takes a JSON array, such as [\"/bin/bash\", \"-c\"]"))?,
        ),
        "CMD" => InstructionKind::Cmd(command_line(rest()?)),
        "ENTRYPOINT" => InstructionKind::Entrypoint(command_line(rest()?)),
        "LABEL" | "EXPOSE" | "VOLUME" | "STOPSIGNAL" | "HEALTHCHECK" | "MAINTAINER" => {
            InstructionKind::NoEffect
        }
        "ONBUILD" => {
            return Err(
                unsupported("ONBUILD").with_hint("Put the instruction in the Dockerfile that needs it")
            );
        }
        other => {
            return Err(Error::request(format!("\"{}\" is not an instruction", excerpt(other)))
                .with_hint(format!("To continue the line before it, end that with {escape}")));
        }
    })
}

/// The values of the leading `--NAME=VALUE` words, and what follows them. Any other flag is refused.
fn flags<'a, const N: usize>(
    line: &'a LogicalLine,
    known: [&str; N],
    escape: char,
) -> Result<([Option<String>; N], &'a str)> {
    let (mut values, mut rest) = ([const { None }; N], &*line.rest);
    for word in words(&line.rest, escape) {
        let Some(flag) = word.strip_prefix("--") else { break };
        let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
        let shown = format!("{} --{}", line.keyword, excerpt(name));
        match known.iter().position(|known| *known == name) {
            None => return Err(refuse_flag(&shown)),
            Some(_) if !flag.contains('=') && name != "link" => {
                return Err(Error::request(format!("{shown} takes its value after an =")));
            }
            Some(index) if values[index].is_some() => {
                return Err(Error::request(format!("{shown} is given twice")));
            }
            Some(index) => values[index] = Some(value.into()),
        }
        rest = rest.trim_ascii_start().strip_prefix(word).unwrap_or_default().trim_ascii_start();
    }
    Ok((values, rest))
}

fn refuse_flag(shown: &str) -> Error {
    unsupported(shown).with_hint(match shown {
        "RUN --mount" => {
            "Remove it. A cache is only for speed, and COPY or the policy's mounts can bring files"
        }
        "RUN --network" => "Remove it. The policy says which hosts a step may reach",
        _ => "Remove it",
    })
}

fn json(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// As in Docker, whatever is not a JSON array of strings is for the shell.
fn command_line(text: &str) -> CommandLine {
    json(text).map_or_else(|| CommandLine::Shell(text.into()), CommandLine::Exec)
}

fn run(text: &str, heredocs: &[Heredoc]) -> Result<InstructionKind> {
    let script = match heredocs {
        [] if json(text).is_some_and(|words| words.is_empty()) => {
            return Err(Error::request("RUN needs a program"));
        }
        [] => return Ok(InstructionKind::Run(command_line(text))),
        [only] if text == only.word && !text.contains(['>', '|', '&', ';']) => only.content(),
        // The shell reads these itself.
        _ => heredocs.iter().fold(format!("{text}\n"), |script, it| script + &it.raw + &it.name + "\n"),
    };
    Ok(if script.starts_with("#!") {
        InstructionKind::RunScript(script)
    } else {
        InstructionKind::Run(CommandLine::Shell(script))
    })
}

fn copy(line: &LogicalLine, escape: char) -> Result<CopyArguments> {
    // `--link` changes how Docker caches the step, and not what is copied.
    let ([from, chown, chmod, _], rest) = flags(line, ["from", "chown", "chmod", "link"], escape)?;
    let is_add = line.keyword == "ADD";
    if is_add && from.is_some() {
        return Err(unsupported("ADD --from").with_hint("Use COPY"));
    }
    let rest =
        line.heredocs.iter().fold(rest.to_owned(), |rest, heredoc| rest.replacen(&heredoc.word, "", 1));
    let mut sources =
        json(&rest).unwrap_or_else(|| words(&rest, escape).into_iter().map(Into::into).collect());
    let Some(destination) = sources.pop().filter(|_| sources.len() + line.heredocs.len() > 0) else {
        return Err(Error::request(format!("{} needs a source and a destination", line.keyword)));
    };
    sources.iter().try_for_each(|source| check_local(source, is_add))?;
    Ok(CopyArguments { is_add, from, chown, chmod, sources, heredocs: line.heredocs.clone(), destination })
}

pub(super) fn check_local(source: &str, is_add: bool) -> Result<()> {
    if ["http://", "https://", "git://", "ssh://", "git@"].iter().any(|start| source.starts_with(start)) {
        return Err(unsupported(if is_add { "ADD of a URL" } else { "COPY of a URL" })
            .with_hint("Put the file in the context, or download it in a RUN"));
    }
    Ok(())
}

fn variables(text: &str, escape: char) -> Result<Vec<(String, String)>> {
    let malformed = || Error::request("ENV takes NAME=VALUE").with_hint("Put a value with spaces in quotes");
    match first_word(text) {
        (name, _) if name.contains('=') => {
            let pair = |word: &str| word.split_once('=').map(|(name, value)| (name.into(), value.into()));
            words(text, escape).into_iter().map(|word| pair(word).ok_or_else(malformed)).collect()
        }
        (_, "") => Err(malformed()),
        (name, value) => Ok(vec![(name.into(), value.into())]),
    }
}

fn argument(word: &str) -> Result<Argument> {
    match word.split_once('=').map_or((word, None), |(name, default)| (name, Some(default.into()))) {
        ("", _) => Err(Error::request("ARG takes NAME or NAME=DEFAULT")),
        (name, default) => Ok(Argument { name: name.into(), default }),
    }
}
