//! Expands `grammar.toml` into cases.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fastrand::Rng;
use syscalls::x86_64::Sysno;

use crate::case::Case;
use crate::oracle::Mode;

pub type Grammar = BTreeMap<String, Vec<String>>;

pub fn grammar(mode: Mode) -> &'static Grammar {
    static GRAMMARS: LazyLock<[Grammar; 3]> =
        LazyLock::new(|| [&[][..], &["image"], &["image", "root_inside"]].map(load));
    &GRAMMARS[mode as usize]
}

/// With these tables of `grammar-modes.toml`.
fn load(tables: &[&str]) -> Grammar {
    let mut rules: Grammar = toml::from_str(include_str!("grammar.toml")).unwrap();
    let added: BTreeMap<String, Grammar> = toml::from_str(include_str!("grammar-modes.toml")).unwrap();
    for (name, choices) in tables.iter().flat_map(|table| added[*table].clone()) {
        rules.entry(name).or_default().extend(choices);
    }
    // TOML's single quotes, which spare the escaping of double ones, have no escape for a newline.
    rules.values_mut().flatten().for_each(|choice| *choice = choice.replace("\\n", "\n"));
    let is_free = |name: &String| !rules["aimed_calls"].contains(name);
    let calls: Vec<_> = Sysno::iter().map(|call| call.name().to_owned()).filter(is_free).collect();
    rules.insert("any_call".into(), calls);
    rules
}

/// It depends on these three and the grammar, and on nothing else.
pub fn case(mode: Mode, seed: u64, number: u64) -> Case {
    let mut text = String::new();
    expand(grammar(mode), "<case>", &mut Rng::with_seed(Rng::with_seed(seed).u64(..) ^ number), &mut text);
    text.parse().unwrap()
}

fn expand(grammar: &Grammar, mut template: &str, rng: &mut Rng, text: &mut String) {
    while let Some((before, rest)) = template.split_once('<') {
        let (hole, after) = rest.split_once('>').unwrap();
        text.push_str(before);
        template = after;
        match hole.split_once(' ') {
            None if hole.contains("..") => text.push_str(&within(hole, rng).to_string()),
            None => expand(grammar, rng.choice(&grammar[hole]).unwrap(), rng, text),
            Some((amount, rule)) => {
                let times = match amount.strip_suffix('%') {
                    Some(chance) => (rng.u64(..100) < chance.parse().unwrap()).into(),
                    None => within(amount, rng),
                };
                for _ in 0..times {
                    expand(grammar, rng.choice(&grammar[rule]).unwrap(), rng, text);
                    text.push('\n');
                }
            }
        }
    }
    text.push_str(template);
}

fn within(range: &str, rng: &mut Rng) -> u64 {
    let (least, most) = range.split_once("..").unwrap();
    rng.u64(least.parse::<u64>().unwrap()..=most.parse().unwrap())
}
