//! Turns snippets into commands. All those in C become one program, because compiling is slow.

use std::fmt::Write;
use std::path::Path;

use stockade::Command;
use tempfile::TempDir;

use crate::snippet::Snippet;

pub struct Programs(TempDir);

impl Programs {
    pub fn compile(snippets: &[Snippet]) -> Self {
        let mut source = include_str!("prelude/prelude.c").to_owned();
        source += "int main(int count, char **words) {\n";
        for (name, body) in snippets.iter().filter_map(|snippet| Some((&snippet.name, snippet.c.as_ref()?))) {
            writeln!(
                source,
                "if (!strcmp(words[1], \"{name}\")) {{\n#line 1 \"{name}\"\n{body}\nreturn 0; }}"
            )
            .unwrap();
        }
        source += "abort(); }\n";
        let this = Self(crate::support::public_folder());
        std::fs::write(this.folder().join("snippets.c"), source).unwrap();
        let mut compiler = std::process::Command::new("cc");
        compiler.args(["-Werror", "-pthread", "-o", "snippets", "snippets.c"]).current_dir(this.folder());
        assert!(compiler.status().unwrap().success(), "the snippets in C do not compile");
        this
    }

    /// For the policy to show.
    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn command(&self, snippet: &Snippet) -> Command {
        let compiled = || Command::new(self.folder().join("snippets")).arg(&snippet.name);
        snippet.python.as_deref().map(python).or(snippet.shell.as_deref().map(shell)).unwrap_or_else(compiled)
    }
}

pub fn python(code: &str) -> Command {
    Command::new("/usr/bin/python3").args([
        "-S",
        "-I",
        "-c",
        &[include_str!("prelude/prelude.py"), code].concat(),
    ])
}

pub fn shell(code: &str) -> Command {
    Command::new("/bin/sh").args(["-c", &shell_text(code)])
}

pub fn shell_text(code: &str) -> String {
    [include_str!("prelude/prelude.sh"), code].concat()
}
