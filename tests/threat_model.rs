//! The threat model may name only tests that exist.

use std::fs;
use std::path::Path;

fn gather(folder: &Path, text: &mut String) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            gather(&path, text);
        } else if path.extension().is_some_and(|extension| extension == "rs" || extension == "py") {
            *text += &fs::read_to_string(path).unwrap();
        }
    }
}

#[test]
fn every_promise_names_tests_that_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut code = String::new();
    ["src", "tests"].iter().for_each(|folder| gather(&root.join(folder), &mut code));
    let model = fs::read_to_string(root.join("docs/reference/threat-model.md")).unwrap();
    let promises = model.split_once("## Promises").unwrap().1.split_once("## Out of scope").unwrap().0;
    let is_row = |line: &&str| line.starts_with("| ") && !line.ends_with("| Tests |");
    let rows: Vec<_> = promises.lines().filter(is_row).collect();
    assert!(rows.len() > 30);
    for row in rows {
        let names: Vec<_> = row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect();
        assert!(!names.is_empty(), "no test stands behind {row}");
        for name in names {
            let exists = match name.split_once("::") {
                Some((topic, snippet)) => {
                    fs::read_to_string(root.join(format!("tests/guards/snippets/{topic}.toml")))
                        .is_ok_and(|snippets| snippets.contains(&format!("\n[{snippet}]\n")))
                }
                None => ["fn", "def"].iter().any(|keyword| code.contains(&format!("{keyword} {name}("))),
            };
            assert!(exists, "there is no test {name}");
        }
    }
}
