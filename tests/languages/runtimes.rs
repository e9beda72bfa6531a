//! Runtimes that size themselves for the host, under a sandbox's limits.

use std::fs;

use crate::skip::{has_language, has_toolchain};
use crate::support::{Cli, Tree, installed};

/// Holds as many MiB as its argument says, while it makes 1 GiB of garbage that lives for a while.
const JAVA: &str = "class Main { public static void main(String[] args) {
    var held = new byte[Integer.parseInt(args[0]) * 16][];
    for (int i = 0; i < 16384; i++) held[i % held.length] = new byte[65536];
    System.out.println(\"done\");
} }";

const CSHARP: &str = "var held = new byte[int.Parse(args[0]) * 16][];
    for (int i = 0; i < 16384; i++) Array.Fill(held[i % held.Length] = new byte[65536], (byte)1);
    Console.WriteLine(\"done\");";

const JAVASCRIPT: &str = "const memory = new WebAssembly.Memory({ initial: 1, maximum: 65536 });
    new WebAssembly.Instance(new WebAssembly.Module(Uint8Array.of(0, 97, 115, 109, 1, 0, 0, 0)));
    const held = new Array(process.argv[2] * 16);
    for (let i = 0; i < 16384; i++) held[i % held.length] = new Array(8192).fill(0.5);
    console.log('done');";

fn lives_within_256_mib(language: &str, code: &str) {
    if !has_language(language) {
        return;
    }
    let holding = |mib| ["--memory", "256M", "--lang", language, "-c", code, "--", mib];
    assert_eq!(Cli::new().printed("run", &holding("64")), "done\n");
    let out = Cli::new().json("run", &holding("512"));
    assert_eq!((&out["status"], &out["stage"]), (&"memory_limit".into(), &"run".into()), "{out:#}");
}

#[test]
fn java_lives_within_256_mib() {
    lives_within_256_mib("java", JAVA);
}

#[test]
fn dotnet_lives_within_256_mib() {
    lives_within_256_mib("csharp", CSHARP);
}

#[test]
fn node_with_wasm_lives_within_256_mib() {
    lives_within_256_mib("javascript", JAVASCRIPT);
}

#[test]
fn java_sizes_its_pools_for_the_limits() {
    if !has_language("java") {
        return;
    }
    let code = "class A { public static void main(String[] a) {
        System.out.print(Runtime.getRuntime().availableProcessors());
    } }";
    assert_eq!(Cli::new().printed("run", &["--cpus", "1", "--lang", "java", "-c", code]), "1");
}

#[test]
fn a_plot_from_a_venv_comes_back() {
    if !has_toolchain("science") {
        return;
    }
    let script = "import matplotlib.pyplot as plt, numpy as np, pandas as pd
frame = pd.read_csv('data.csv')
frame.plot(x='x', y='y', title='Größe')
plt.savefig('plot.png')
print(np.polyfit(frame.x, frame.y, 1).round(6).tolist())";
    let tree = Tree::new(&[("job/main.py", script), ("job/data.csv", "x,y\n0,1\n1,3\n2,5\n")]);
    let stockade = tree.stockade().env("VIRTUAL_ENV", installed("science"));
    assert_eq!(stockade.printed("run", &["--out", "out", "job"]), "[2.0, 1.0]\n");
    assert!(fs::read(tree.at("out/plot.png")).unwrap().starts_with(b"\x89PNG"));
}

/// With one task allowed, any host of two cores has more cores than `processes`.
#[test]
fn numpy_imports_with_fewer_processes_than_cores() {
    if !has_toolchain("science") {
        return;
    }
    let code = "import numpy as np; print((np.ones((300, 300)) @ np.ones((300, 300)))[0, 0])";
    let stockade = Cli::new().env("VIRTUAL_ENV", installed("science"));
    let out = stockade.json("run", &["--processes", "1", "--lang", "python", "-c", code]);
    assert_eq!((&out["stdout"], &out["limits_hit"]), (&"300.0\n".into(), &serde_json::json!([])), "{out:#}");
}
