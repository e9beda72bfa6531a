//! Stockade's speed, beside a bare exec and other sandboxes. `cargo bench --profile dist --bench speed -- NAME...`
//! runs some parts.
//!
//! A machine's speed drifts, so contenders take turns and only the figures of one run compare.

#[path = "../../tests/service/backends.rs"]
mod backends;
#[path = "../../tests/service/harness.rs"]
mod harness;
#[path = "../../tests/support/images.rs"]
mod images;
#[allow(dead_code)]
#[path = "../../tests/service/setup.rs"]
mod setup;
#[path = "../../tests/support/mod.rs"]
mod support;

mod agent;
mod cluster;
mod compile;
mod contenders;
mod density;
mod http;
mod image;
mod judge;
mod python;
mod rounds;
mod start;
mod tenants;
mod work;

const PARTS: [(&str, fn()); 20] = [
    ("start", start::latency),
    ("steps", start::steps),
    ("sustained", start::sustained),
    ("cpu", start::cpu),
    ("python", python::latency),
    ("cells", python::cells),
    ("compile", compile::new_sources),
    ("compiled", compile::known_source),
    ("shell", agent::shell),
    ("port", agent::port),
    ("image", image::start),
    ("judge", judge::cases),
    ("interactor", judge::interactor),
    ("work", work::inside_and_outside),
    ("stream", work::stream),
    ("density", density::idle_sandboxes),
    ("fairness", tenants::fairness),
    ("load", tenants::load),
    ("cluster", cluster::latency),
    ("nodes", cluster::database_load),
];

fn main() {
    let asked = Vec::from_iter(std::env::args().skip(1).filter(|arg| !arg.starts_with('-')));
    let names = PARTS.map(|(name, _)| name);
    assert!(asked.iter().all(|name| names.contains(&name.as_str())), "the parts are {names:?}");
    for (name, part) in PARTS {
        if asked.is_empty() || asked.iter().any(|asked| asked == name) {
            part();
        }
    }
}
