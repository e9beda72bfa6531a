//! The stages that a target needs, and what each of them starts from.

use std::collections::BTreeMap;

use super::expand::{Expander, Variables};
use super::parse::{Dockerfile, InstructionKind, Stage};
use super::{at_line, unsupported};
use crate::error::excerpt;
use crate::{Error, Result};

/// This host's, as Go names it.
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
const PLATFORM_SUFFIXES: &[&str] = match cfg!(target_arch = "aarch64") {
    true => &["arm64", "arm64/v8", "aarch64"],
    false => &["amd64", "amd64/v1", "x86_64", "x86-64"],
};

/// What a `FROM` or a `COPY --from` names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Base {
    Scratch,
    /// An earlier one, by its place in the file.
    Stage(usize),
    Image(String),
}

pub(crate) struct Stages<'a> {
    pub(super) file: &'a Dockerfile,
    pub(super) expander: Expander,
    /// The caller's.
    pub(super) given: &'a Variables,
    /// The values of the `ARG`s before the first `FROM`.
    pub(super) global: Variables,
    /// By their places in the file, so the target is last.
    pub(super) needed: BTreeMap<usize, Base>,
    /// Each with the first line that names it.
    pub images: BTreeMap<String, usize>,
}

impl<'a> Stages<'a> {
    /// With no `target`, the last stage is the target.
    pub fn select(file: &'a Dockerfile, given: &'a Variables, target: Option<&str>) -> Result<Self> {
        let (expander, mut global) = (Expander::new(file.escape), platform_arguments());
        global
            .iter_mut()
            .for_each(|(name, value)| given.get(name).into_iter().for_each(|it| value.clone_from(it)));
        for (line, argument) in &file.arguments {
            let default = argument.default.as_ref().map(|default| expander.word(default, &global));
            let value = given.get(&argument.name).cloned().map(Ok).or(default).transpose();
            global.extend(value.map_err(at_line(*line))?.map(|value| (argument.name.clone(), value)));
        }
        let mut stages =
            Self { file, expander, given, global, needed: BTreeMap::new(), images: BTreeMap::new() };
        let mut wanted = vec![target.map_or(Ok(file.stages.len() - 1), |name| find_target(file, name))?];
        while let Some(index) = wanted.pop() {
            if !stages.needed.contains_key(&index) {
                wanted.extend(stages.add(index)?);
            }
        }
        Ok(stages)
    }

    /// The caller's arguments that no `ARG` declares.
    pub fn unused_arguments(&self) -> impl Iterator<Item = &String> {
        let instructions = self.file.stages.iter().flat_map(|stage| &stage.instructions);
        let inner = instructions.flat_map(|instruction| match &instruction.kind {
            InstructionKind::Arg(arguments) => &arguments[..],
            _ => &[],
        });
        let declared = Vec::from_iter(inner.map(|argument| &argument.name).chain(self.global.keys()));
        self.given.keys().filter(move |name| !declared.contains(name))
    }

    /// Returns the stages that this one needs.
    fn add(&mut self, index: usize) -> Result<Vec<usize>> {
        let stage = &self.file.stages[index];
        let base = self.base_of(stage, index).map_err(at_line(stage.line))?;
        let mut sources = vec![(stage.line, base.clone())];
        for instruction in &stage.instructions {
            if let InstructionKind::Copy(copy) = &instruction.kind
                && let Some(from) = &copy.from
            {
                sources.push((
                    instruction.line,
                    self.source_of(from, index).map_err(at_line(instruction.line))?,
                ));
            }
        }
        self.needed.insert(index, base);
        let mut others = Vec::new();
        for (line, source) in sources {
            match source {
                Base::Scratch => {}
                Base::Stage(other) => others.push(other),
                Base::Image(name) => drop(
                    self.images.entry(name).and_modify(|first| *first = line.min(*first)).or_insert(line),
                ),
            }
        }
        Ok(others)
    }

    fn base_of(&self, stage: &Stage, index: usize) -> Result<Base> {
        if let Some(platform) = &stage.platform {
            check_platform(&self.expander.word(platform, &self.global)?)?;
        }
        let name = self.expander.word(&stage.base, &self.global)?;
        Ok(match self.file.stage_named(&name).filter(|other| *other < index) {
            Some(other) => Base::Stage(other),
            None if name.is_empty() => {
                return Err(Error::request("the name after FROM is empty").with_hint("Give its ARG a value"));
            }
            None if name == "scratch" => Base::Scratch,
            None => Base::Image(name),
        })
    }

    /// What `--from` names in the stage at `index`.
    pub(super) fn source_of(&self, from: &str, index: usize) -> Result<Base> {
        if from.contains('$') {
            return Err(unsupported("a variable in --from")
                .with_hint("Name a stage that has the variable in its FROM"));
        }
        let from = self.expander.word(from, &Variables::new())?;
        match from.parse().ok().or_else(|| self.file.stage_named(&from)) {
            Some(other) if other < index => Ok(Base::Stage(other)),
            Some(_) => Err(Error::request(format!("--from={from} is not an earlier stage"))),
            None => Ok(Base::Image(from)),
        }
    }
}

fn find_target(file: &Dockerfile, name: &str) -> Result<usize> {
    file.stage_named(name).ok_or_else(|| {
        let names = Vec::from_iter(file.stages.iter().filter_map(|stage| stage.name.as_deref()));
        Error::request(format!("it has no stage named \"{}\"", excerpt(name))).with_hint(match names[..] {
            [] => "Name one with FROM IMAGE AS NAME".into(),
            _ => format!("It has {}", names.join(", ")),
        })
    })
}

fn platform_arguments() -> Variables {
    let platform = format!("linux/{ARCHITECTURE}");
    let values = [("PLATFORM", &*platform), ("OS", "linux"), ("ARCH", ARCHITECTURE), ("VARIANT", "")];
    let both =
        |(name, value): (&str, &str)| ["BUILD", "TARGET"].map(|side| ([side, name].concat(), value.into()));
    values.into_iter().flat_map(both).collect()
}

fn check_platform(platform: &str) -> Result<()> {
    let lower = platform.to_ascii_lowercase();
    if ["", "linux"].contains(&&*lower)
        || PLATFORM_SUFFIXES.contains(&lower.strip_prefix("linux/").unwrap_or(&lower))
    {
        return Ok(());
    }
    Err(unsupported(format_args!("FROM --platform={}", excerpt(platform)))
        .with_hint(format!("This host is linux/{ARCHITECTURE}, and emulates no other")))
}
