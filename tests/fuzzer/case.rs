//! A case as text: one sandbox's settings, then its programs. `grammar.toml` shows every line.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

const HEADER: &str = "stockade-case 1";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Case {
    pub settings: Vec<String>,
    pub programs: Vec<Program>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Program {
    /// What the caller does with it, such as `wait` or `cancel 3`.
    pub handling: String,
    pub actions: Vec<String>,
}

/// One line of a program: `[MARK] [REGISTER =] [repeat|many|each N] VERB [ARGUMENT...]`.
pub struct Action<'a> {
    /// `fails` must fail, `refused` must also be named as a denial, and `raw` may do anything.
    pub mark: Option<&'a str>,
    before_verb: Vec<&'a str>,
    pub verb: &'a str,
    pub arguments: Vec<&'a str>,
}

impl<'a> Action<'a> {
    pub fn new(line: &'a str) -> Self {
        let mut words: Vec<_> = line.split(' ').collect();
        let mark = matches!(words[..], ["fails" | "refused" | "raw", _, ..]).then(|| words.remove(0));
        let mut before_verb = Vec::new();
        while matches!(words[..], [_, "=", _, ..] | ["repeat" | "many" | "each", _, _, ..]) {
            before_verb.extend(words.drain(..2));
        }
        Self { mark, before_verb, verb: words.remove(0), arguments: words }
    }

    /// As the interpreter takes it: with no mark, and a system call by its number.
    fn lowered(&self) -> String {
        let number = self.verb.parse::<syscalls::x86_64::Sysno>().map(|call| call.id().to_string());
        [&self.before_verb[..], &[number.as_deref().unwrap_or(self.verb)], &self.arguments].concat().join(" ")
    }
}

impl Program {
    pub fn is_cell(&self) -> bool {
        self.handling.starts_with("cell ")
    }

    pub fn is_in_shell(&self) -> bool {
        self.handling.starts_with("shell ")
    }

    /// Of a cell, or of a command of the shell.
    pub fn cell_timeout(&self) -> Duration {
        Duration::from_millis(self.handling.rsplit(' ').next().unwrap().parse().unwrap())
    }

    pub fn parsed(&self) -> Vec<Action<'_>> {
        self.actions.iter().map(|line| Action::new(line)).collect()
    }

    pub fn lowered(&self) -> String {
        self.parsed().iter().map(|action| action.lowered() + "\n").collect()
    }
}

impl Case {
    /// What follows `name` on each setting that starts with it.
    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let split = self.settings.iter().map(|line| line.split_once(' ').unwrap_or((line, "")));
        split.filter(move |(first, _)| *first == name).map(|(_, rest)| rest)
    }

    pub fn has(&self, name: &str) -> bool {
        self.values(name).next().is_some()
    }

    /// Whether it makes many descriptors, to fill the kernel's memory through them.
    pub fn is_hog(&self) -> bool {
        self.programs.iter().flat_map(Program::parsed).any(|action| action.before_verb.contains(&"many"))
    }

    pub fn needs_python(&self) -> bool {
        self.has("python") || self.programs.iter().any(Program::is_cell)
    }

    pub fn is_costly(&self) -> bool {
        self.is_hog()
            || self.needs_python()
            || self.has("pooled")
            || self.has("compiled")
            || self.has("secret")
    }

    pub fn action_count(&self) -> usize {
        self.programs.iter().map(|program| program.actions.len()).sum()
    }
}

impl FromStr for Case {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const SETTINGS: [&str; 22] = [
            "extends",
            "limit",
            "allow",
            "deny",
            "read",
            "write",
            "review",
            "host",
            "secret",
            "stdin",
            "pooled",
            "python",
            "compiled",
            "together",
            "during",
            "fetch",
            "export",
            "keep",
            "judged",
            "interactor",
            "user",
            "disk_folder",
        ];
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        if lines.next() != Some(HEADER) {
            return Err(format!("a case starts with the line {HEADER:?}"));
        }
        let mut case = Self::default();
        for line in lines {
            let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
            match case.programs.last_mut() {
                _ if first == "program" => {
                    case.programs.push(Program { handling: rest.into(), actions: Vec::new() });
                }
                Some(program) => program.actions.push(line.into()),
                None if SETTINGS.contains(&first) => case.settings.push(line.into()),
                None => return Err(format!("{first:?} is not a setting. The settings are {SETTINGS:?}")),
            }
        }
        if case.programs.is_empty() { Err("the case has no program".into()) } else { Ok(case) }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADER}")?;
        self.settings.iter().try_for_each(|setting| writeln!(f, "{setting}"))?;
        self.programs.iter().try_for_each(|program| {
            writeln!(f, "program {}", program.handling)?;
            program.actions.iter().try_for_each(|action| writeln!(f, "    {action}"))
        })
    }
}
