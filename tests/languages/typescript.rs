//! Each of the toolchains that can run TypeScript.

use crate::skip::has_toolchain;
use crate::support::{Cli, Tree, assert_mentions, installed};

const LIBRARY: &str = "export enum Color { Red, Green }
    export interface Point { x: number }
    export class Box { constructor(public size: number) {} }";

const COMMON_JS: &str = "import { Box, Color, Point } from './lib';
    const point: Point = { x: new Box(2).size };
    if (require.main === module) console.log(Color[1], point.x, require('os').EOL.length);";

const MODULE: &str = "import { Color } from './lib.ts';
    const n: number = await Promise.resolve(2);
    console.log(Color[1], n, import.meta.url.startsWith('file:'));";

fn project(main: &str) -> Tree {
    Tree::new(&[("app/main.ts", main), ("app/lib.ts", LIBRARY), ("app/tsconfig.json", "{}")])
}

fn can_run(toolchain: &str) -> bool {
    has_toolchain(toolchain) && has_toolchain("node")
}

fn with(tree: &Tree, toolchain: &str) -> Cli {
    tree.stockade().path(&[installed(toolchain).join("bin"), installed("node/bin")])
}

fn runs_both_kinds_of_module(toolchain: &str) {
    if !can_run(toolchain) {
        return;
    }
    assert_eq!(with(&project(COMMON_JS), toolchain).printed("run", &["app"]), "Green 2 1\n");
    assert_eq!(with(&project(MODULE), toolchain).printed("run", &["app"]), "Green 2 true\n");
}

#[test]
fn esbuild() {
    runs_both_kinds_of_module("esbuild");
}

#[test]
fn tsx() {
    runs_both_kinds_of_module("tsx");
}

#[test]
fn tsc() {
    runs_both_kinds_of_module("tsc");
}

#[test]
fn node_alone() {
    if !can_run("node") {
        return;
    }
    for import in ["./lib.ts", "./lib.js", "./lib"] {
        let tree = project(&MODULE.replace("./lib.ts", import));
        assert_eq!(with(&tree, "node").printed("run", &["app"]), "Green 2 true\n");
    }
}

#[test]
fn a_stack_trace_names_the_typescript_line() {
    for toolchain in ["esbuild", "tsx", "tsc", "node"].into_iter().filter(|name| can_run(name)) {
        let tree = project("interface A {\n  a: 1\n}\nthrow new Error('boom');");
        let out = with(&tree, toolchain).json("run", &["app"]);
        assert_mentions(out["stderr"].as_str().unwrap(), &["boom", "/workspace/main.ts:4"]);
    }
}

#[test]
fn packages_and_data_beside_the_sources_are_found() {
    if !can_run("esbuild") {
        return;
    }
    let tree = project(
        "import n from 'n'; console.log(n, require('fs').readFileSync(__dirname + '/a.txt', 'utf8'));",
    );
    tree.write("app/node_modules/n/index.js", "module.exports = 42;");
    tree.write("app/a.txt", "data");
    assert_eq!(with(&tree, "esbuild").printed("run", &["app"]), "42 data\n");
}
