//! Random changes, after each round of which a fork or a resumed snapshot has to show the very same tree.

use fastrand::Rng;

use super::{Rig, image, policy, run};

/// Every name with its kind, mode, owner, time and content, and the first name of its inode.
const DESCRIBE: &str = r#"
all() { find / -mindepth 1 \( -path /proc -o -path /dev -o -path /sys -o -path /run -o -path /bin \) -prune -o "$@"; }
all ! -type s -exec stat -c '%n|%F|%a|%u:%g|%y|%N' {} + 2>&1 | sort
all -type f -exec md5sum {} + 2>&1 | sort
all -type f -exec stat -c '%n|%d:%i' {} + 2>&1 | sort | awk -F'|' '$2 && first[$2] { print $1, "=", first[$2] } !first[$2] { first[$2] = $1 }'
"#;
/// The image has the first three.
const NAMES: [&str; 8] = ["a", "b", "c", "a", "b", ".wh.a", ".wh..wh..opq", "with space"];

/// It may fail, as when a path leads through a file.
fn operation(rng: &mut Rng) -> String {
    let mut path = || {
        let names = Vec::from_iter((0..rng.usize(1..4)).map(|_| NAMES[rng.usize(..NAMES.len())]));
        format!("'{}'", names.join("/"))
    };
    let (path, other, number) = (path(), path(), rng.u32(..60000));
    let mode = ["0", "100", "400", "500", "644", "755", "755", "1777"][rng.usize(..8)];
    match rng.u8(..14) {
        0 | 1 => format!("mkdir -p {path}"),
        2 | 3 => format!("test -p {path} || echo {number} >> {path}"),
        4 => format!("rm -rf {path}"),
        5 => format!("rm -rf {path}; mkdir {path}"),
        6 => format!("rm -rf {path}; echo {number} > {path}"),
        7 => format!("mv -fT {path} {other}"),
        8 => format!("ln -sfn {other} {path} || mkfifo {other}"),
        9 => format!("chmod {mode} {path}"),
        10 => format!("chown -h {number}:7 {path}"),
        11 => format!("touch -d @{number} -c {path}"),
        12 => format!("test -p {path} || echo x | dd of={path} bs=1 seek={number}0"),
        // In one folder: an overlay does not know that a file in a moved folder has a name outside it.
        _ => format!("echo {number} > {path}/{number} && ln {path}/{number} {path}/{number}-too"),
    }
}

async fn compare(seeds: std::ops::Range<u64>, rounds: usize) {
    let Some(image) = image() else { return };
    let (layout, rig) = (image.build(), Rig::new().await);
    let modes = [("", "/opt"), ("user = 'root'", "/opt"), ("user = 'app'", "/srv/app")];
    for (seed, (keys, top)) in seeds.zip(modes.into_iter().cycle()) {
        let (mut rng, policy) = (Rng::with_seed(seed), policy(&layout, keys));
        let (mut sandbox, mut history) = (rig.after(&policy, "true").await, String::new());
        let mut before = run(&sandbox, DESCRIBE).await;
        for round in 0..rounds {
            let script = Vec::from_iter((0..25).map(|_| operation(&mut rng))).join("\n");
            run(&sandbox, &format!("cd {top}; set +e; exec 2> /dev/null\n{script}\necho {round} > round"))
                .await;
            let is_fork = rng.bool();
            history += &format!("{script}\n# is_fork: {is_fork}\n");
            let copy = match is_fork {
                true => sandbox.fork().await.unwrap(),
                false => rig.resume(&policy, &rig.save(&sandbox).await).await.unwrap(),
            };
            if round + 1 == rounds {
                // What was locked is compared too.
                for each in [&sandbox, &copy] {
                    run(each, &format!("find {top} -type d -exec chmod u+rx {{}} ';'; find {top} -type f ! -perm -400 -exec chmod u+r {{}} +")).await;
                }
            }
            let (original, copied) = (run(&sandbox, DESCRIBE).await, run(&copy, DESCRIBE).await);
            let only_in = |a: &str, b: &str| {
                Vec::from_iter(a.lines().filter(|line| !b.lines().any(|it| it == *line))).join("\n")
            };
            let (lost, added) = (only_in(&original, &copied), only_in(&copied, &original));
            assert!(original == copied, "seed {seed}:\n{history}lost:\n{lost}\nadded:\n{added}");
            assert_ne!(original, before);
            (sandbox, before) = (copy, copied);
        }
    }
}

#[tokio::test]
async fn a_copy_has_the_same_tree_after_random_changes() {
    compare(0..3, 5).await;
}

#[tokio::test]
#[ignore = "it makes 720 copies"]
async fn release_tier_a_copy_has_the_same_tree_after_many_random_changes() {
    compare(3..63, 12).await;
}
