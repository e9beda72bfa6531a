//! What the supervisor and the lasting shell say to each other. `driver.bash` is the other side.
//!
//! The shell is an interactive Bash with no terminal, which neither a syntax error nor SIGINT ends. A request is
//! shell input, with the command as one quoted word. Replies are lines on a pipe of their own, and a guest can forge
//! them, which affects only its own results.

use std::fmt::Write;

use crate::Command;

pub(super) const DRIVER: &str = include_str!("driver.bash");
/// The longest reply.
pub(super) const MAX_LINE: usize = 128;

/// Its one further argument is the number of the pipe for replies.
pub(super) fn command() -> Command {
    let script = r#"exec 39>&1 40>&2 41>&"$0" 2>/dev/null; eval "exec $0>&-"
        exec -a bash "$BASH" --norc --noprofile --noediting +H +o history -i"#;
    Command::bash().args(["-c", script])
}

/// An interrupt drops the rest of the line that is running, so the reply has a line of its own.
pub(super) fn request(number: u64, line: &str, merges_output: bool) -> String {
    let mut quoted = String::with_capacity(line.len());
    for byte in line.bytes() {
        match byte {
            b' '..=b'~' if !b"'\\".contains(&byte) => quoted.push(byte.into()),
            _ => _ = write!(quoted, "\\x{byte:02x}"),
        }
    }
    let stderr = if merges_output { 1 } else { 40 };
    let redirections = format!(">&39 2>&{stderr} 39>&- 40>&- 41>&- 42<&-");
    let mut script =
        format!(r#"__stockade_last && :; builtin eval -- "$__stockade_command" </dev/null {redirections}"#);
    // An unclosed substitution corrupts the heap of Bash 5.2, and under `set -e` any syntax error ends the shell.
    // So another Bash parses such a command first.
    if ["$(", "<(", ">(", "set -"].iter().any(|start| line.contains(start)) {
        script = format!("__stockade_check {redirections} || builtin return; {script}");
    }
    // While it reads a file, Bash prints no messages about the terminal that it lacks.
    format!(
        "__stockade_command=$'{quoted}'; __stockade_begin {number}; builtin source /dev/fd/42 42<<<'{script}'\n\
         __stockade_status=$? __stockade_running=; __stockade_end {number}\n"
    )
}

/// What tells one command's processes from those of earlier ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark {
    shell: u64,
    ticks: u64,
    last_pid: u64,
}

impl Mark {
    /// A command that makes the shell drop its own, and sends this signal to the processes of that.
    pub fn interrupt(self, signal: &str) -> Command {
        Command::bash()
            .args(["--norc", "-p", "-c", include_str!("interrupt.bash"), "interrupt"])
            .args([self.shell, self.ticks, self.last_pid].map(|number| number.to_string()))
            .arg(signal)
            .cwd("/")
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Reply {
    Begin(Mark),
    End { code: u8, is_disk_full: bool },
}

/// `None` for a line that is not a reply to request `number`.
pub(super) fn parse(number: u64, line: &[u8]) -> Option<Reply> {
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    let kind = words.next()?;
    let numbers: Vec<u64> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    match (kind, numbers.strip_prefix(&[number])?) {
        ("begin", &[shell, ticks, last_pid]) => Some(Reply::Begin(Mark { shell, ticks, last_pid })),
        ("end", [code, free @ ..]) => {
            // The free blocks and inodes, judged as init does after a command.
            let is_disk_full = matches!(free, [0, _] | [_, 0..=1]);
            Some(Reply::End { code: u8::try_from(*code).ok()?, is_disk_full })
        }
        _ => None,
    }
}
