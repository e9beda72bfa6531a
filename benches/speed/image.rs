//! What an image adds to a start, and to an idle sandbox.

use std::time::Duration;

use stockade::{Command, Policy};

use crate::contenders::{Library, TRUE};
use crate::density::free_kb;
use crate::images::registry::{Auth, Registry};
use crate::images::{self, Image, Layer};
use crate::rounds::{Contender, REST, Rounds};

const IDLE: usize = 200;

pub fn start() {
    let (cache, registry) = (tempfile::tempdir().unwrap(), Registry::start(Auth::None).unwrap());
    let library = Library::new(|builder| builder.image_cache(&cache));
    let layer = |number| {
        (0..5000).fold(Layer::new(), |layer, file| layer.file(&format!("data/{number}/{file}"), [0; 8192]))
    };
    let large = (0..19).map(layer).fold(Image::from_debian("base").unwrap(), Image::layer).build();
    let pushed = |from: &str, name| Policy::default().image(registry.push(from, name));
    let (small, large) =
        (pushed(&images::debian("base").unwrap(), "small:1"), pushed(&large.reference(), "large:1"));
    let policies = [
        ("the host's root", Policy::default()),
        ("Debian", small.clone()),
        ("Debian, root inside", small.user("root")),
        ("20 layers", large.clone()),
        ("20 layers, root inside", large.user("root")),
    ];
    let library = &library;
    let mut contenders = Vec::from_iter(policies.iter().map(|(name, policy)| -> Contender<'_> {
        (name, Box::new(move || drop(library.run(policy, Command::new(TRUE)))))
    }));
    for (title, pause, rounds) in [("back to back", Duration::ZERO, 15), ("after 50 ms idle", REST, 10)] {
        Rounds { rounds, runs_per_turn: 10, pause }.compare(title, 1, &mut contenders);
    }
    println!(
        "\n{:#?}\n\nKiB of the host's free memory for each of {IDLE} idle sandboxes",
        library.runtime.block_on(library.stockade.images().list()).unwrap()
    );
    for (name, policy) in &policies {
        let before = free_kb();
        let sandboxes = Vec::from_iter((0..IDLE).map(|_| {
            library.runtime.block_on(async {
                let sandbox = library.stockade.sandbox(policy).await.unwrap();
                assert!(sandbox.exec(Command::new(TRUE)).await.unwrap().success());
                sandbox
            })
        }));
        println!("{name:<34} {:>9}", before.saturating_sub(free_kb()) / IDLE as u64);
        sandboxes.iter().for_each(|sandbox| library.runtime.block_on(sandbox.stop()));
    }
}
