//! Reads just enough of a Java file to name it and its main class.

use std::path::Path;

#[derive(Debug, Default)]
pub(super) struct Outline {
    package: String,
    /// The public top-level type, or else the file's own name made fit for a class.
    stem: String,
    /// The type with a `main` method, as the JVM names it.
    main: Option<String>,
}

impl Outline {
    pub fn of(code: &str, file: &Path) -> Self {
        let stem = file.file_stem().and_then(|stem| stem.to_str()).filter(|stem| is_name(stem));
        let mut outline = Self { stem: stem.unwrap_or("Main").to_owned(), ..Self::default() };
        // For each open brace, the type whose body it starts.
        let mut scopes: Vec<Option<&str>> = Vec::new();
        let (mut declared, mut is_public, mut parentheses, mut is_compact) = (None, false, 0usize, false);
        let (mut before, mut last) = ("", "");
        let mut tokens = tokens(code);
        while let Some(token) = tokens.next() {
            match (before, last, token) {
                (_, _, "package") => {
                    outline.package = tokens.by_ref().take_while(|part| *part != ";").collect();
                }
                (_, _, "public") if scopes.is_empty() => is_public = true,
                (_, "class" | "interface" | "enum" | "record", name) if before != "." && is_name(name) => {
                    declared = Some(name);
                    if scopes.is_empty() && is_public {
                        name.clone_into(&mut outline.stem);
                    }
                }
                ("void", "main", "(") => {
                    parentheses += 1;
                    is_compact |= scopes.is_empty();
                    if outline.main.is_none() || scopes == [Some(outline.stem.as_str())] {
                        let nesting: Option<Vec<_>> = scopes.iter().copied().collect();
                        outline.main = nesting.map(|names| names.join("$"));
                    }
                }
                (_, _, "(") => parentheses += 1,
                (_, _, ")") => parentheses = parentheses.saturating_sub(1),
                // Braces within parentheses belong to an annotation or a lambda.
                (_, _, "{") if parentheses == 0 => {
                    scopes.push(declared.take());
                    is_public = false;
                }
                (_, _, "}") if parentheses == 0 => _ = scopes.pop(),
                _ => {}
            }
            (before, last) = (last, token);
        }
        // A `main` outside any type makes the file itself the class.
        if is_compact {
            outline.main = None;
        }
        outline
    }

    pub fn file_stem(&self) -> &str {
        &self.stem
    }

    pub fn main_class(&self) -> String {
        let class = self.main.as_deref().unwrap_or(&self.stem);
        // Anything but a plain name could reach the JVM as an option.
        if self.package.split('.').all(is_name) {
            format!("{}.{class}", self.package)
        } else {
            class.to_owned()
        }
    }
}

fn is_name_part(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

fn is_name(word: &str) -> bool {
    word.starts_with(|c: char| !c.is_numeric()) && word.chars().all(is_name_part)
}

/// Words and single marks, without comments and literals.
fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    const SKIPPED: [(&str, &str); 5] =
        [("//", "\n"), ("/*", "*/"), ("\"\"\"", "\"\"\""), ("\"", "\""), ("'", "'")];
    std::iter::from_fn(move || {
        loop {
            rest = rest.trim_start();
            let opened = SKIPPED.iter().find_map(|(open, close)| Some((rest.strip_prefix(open)?, *close)));
            let Some((inside, close)) = opened else { break };
            rest = past(inside, close);
        }
        let word = rest.find(|c| !is_name_part(c)).unwrap_or(rest.len());
        let (token, after) = rest.split_at(word.max(rest.chars().next()?.len_utf8()));
        rest = after;
        Some(token)
    })
}

/// What follows `close`. In a literal, a backslash hides the next character.
fn past<'a>(inside: &'a str, close: &str) -> &'a str {
    let mut chars = inside.chars();
    loop {
        if let Some(after) = chars.as_str().strip_prefix(close) {
            return after;
        }
        match chars.next() {
            Some('\\') if close.starts_with(['"', '\'']) => _ = chars.next(),
            Some(_) => {}
            None => return "",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_code_names_the_file_and_the_main_class() {
        let cases = [
            ("class Util {} class App { MAIN }", "main", "App"),
            ("package a.b; public final class S { MAIN }", "S", "a.b.S"),
            ("class T { MAIN } public class S { MAIN }", "S", "S"),
            ("public interface I {} class App { public class In {} MAIN }", "I", "App"),
            ("public class S { static class In { MAIN } }", "S", "S$In"),
            ("public @A({ B.class }) record Ré(int record) { MAIN }", "Ré", "Ré"),
            (
                "// public class A\n/* package p; */ class C { char c = '{'; String s = \"\\\"{\"; MAIN }",
                "main",
                "C",
            ),
            ("class C { String s = \"\"\"\n \" { \"\"\"; char c = '\\''; MAIN }", "main", "C"),
            ("record P(int x) {} void main() {}", "main", "main"),
            ("package -Xhelp; class C { MAIN }", "main", "C"),
        ];
        for (code, stem, class) in cases {
            let code = code.replace("MAIN", "public static void main(String[] args) {}");
            let outline = Outline::of(&code, "main.java".as_ref());
            assert_eq!((outline.file_stem(), &*outline.main_class()), (stem, class), "{code}");
        }
    }

    proptest::proptest! {
        #[test]
        fn any_text_gives_a_plain_file_name(code in r#"(public |class |package |void main|[a-zé/*"'\\(){};. -]){0,40}"#) {
            let outline = Outline::of(&code, "-a b.java".as_ref());
            assert!(is_name(outline.file_stem()) && !outline.main_class().starts_with(['-', '@']));
        }
    }
}
