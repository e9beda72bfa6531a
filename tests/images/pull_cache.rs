//! The cache, as several `stockade` commands share it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::command::Cli;
use crate::images::http_server::{HttpServer, respond};
use crate::images::{Compression, Image, Layer};
use crate::pull_guards::{content, name};
use crate::support;

fn megabyte(name: &str) -> Layer {
    Layer::new().file(name, vec![b'x'; 1 << 20]).compressed(Compression::Plain)
}

/// Serves an image of two layers, but only half of the second while the flag is set.
fn stalling_registry() -> (HttpServer, Arc<AtomicBool>) {
    let layout = Image::from_scratch().layer(Layer::new().file("a", "1")).layer(megabyte("b")).build();
    let stalls = Arc::new(AtomicBool::new(true));
    let is_stalling = stalls.clone();
    let registry = HttpServer::start(move |request, stream| {
        let body = content(&layout, request);
        if body.len() < 1 << 20 || !is_stalling.load(Ordering::SeqCst) {
            return respond(stream, 200, &[], body);
        }
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
        let _ = stream.write_all(&[head.as_bytes(), &body[..body.len() / 2]].concat());
        // Until the client goes.
        let _ = stream.read(&mut [0]);
    });
    (registry, stalls)
}

/// Starts a command with a terminal as its stderr, and waits until that shows the stalled layer.
fn start_until_stalled(cli: &Cli, subcommand: &str, args: &[&str]) -> (Child, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut terminal = File::from(openpt(flags).unwrap());
    unlockpt(&terminal).unwrap();
    let child =
        cli.command(subcommand, args).stderr(ioctl_tiocgptpeer(&terminal, flags).unwrap()).spawn().unwrap();
    let (mut shown, mut buffer) = (String::new(), [0; 256]);
    support::wait_until("the progress is shown", || {
        let count = terminal.read(&mut buffer).expect(&shown);
        shown.push_str(str::from_utf8(&buffer[..count]).unwrap());
        shown.contains("pulling layer 2 of 2, 512.8KiB of 1.0MiB")
    });
    (child, terminal)
}

#[test]
fn a_pull_that_is_killed_leaves_no_half_image_and_the_next_goes_on() {
    let (cli, (registry, stalls)) = (Cli::new(), stalling_registry());
    let name = name(&registry);
    for (signal, status, subcommand, args) in [
        (Signal::INT, Some(130), "image pull", &[name.as_str()][..]),
        (Signal::KILL, None, "exec", &["--image", &name, "--", "true"]),
    ] {
        let (mut child, _terminal) = start_until_stalled(&cli, subcommand, args);
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), status);
        assert_eq!(cli.listed(), [""; 0]);
    }
    stalls.store(false, Ordering::SeqCst);
    let before = registry.requests().len();
    cli.pull(&[&name]);
    assert_eq!(registry.requests().len() - before, 3, "the manifest, the configuration and the second layer");
    let stored = cli.stored();
    let sizes =
        Vec::from_iter(stored.iter().filter_map(|layer| Some(layer.join("files/b").metadata().ok()?.len())));
    assert_eq!((cli.listed(), stored.len(), sizes), (vec![name], 2, vec![1 << 20]));
}

#[test]
fn parallel_commands_fetch_each_layer_once() {
    let Some(image) = Image::from_busybox() else { return };
    let layout = image.layer(Layer::new().file("a", "1")).build();
    let layers = layout.manifest()["layers"].take();
    let registry =
        HttpServer::start(move |request, stream| respond(stream, 200, &[], content(&layout, request)));
    let (cli, name) = (Cli::new(), name(&registry));
    let start =
        |_| cli.command("exec", &["--image", &name, "--", "cat", "/a"]).stdout(Stdio::piped()).spawn();
    for child in Vec::from_iter((0..4).map(start)) {
        assert_eq!(child.unwrap().wait_with_output().unwrap().stdout, b"1");
    }
    for digest in layers.as_array().unwrap().iter().map(|layer| layer["digest"].as_str().unwrap()) {
        assert_eq!(registry.requests().iter().filter(|request| request.path.ends_with(digest)).count(), 1);
    }
}

#[test]
fn a_shared_layer_is_stored_once_and_goes_with_its_last_image() {
    let layouts = ["a", "b"]
        .map(|top| Image::from_scratch().layer(megabyte("base")).layer(Layer::new().file(top, "")).build());
    let (cli, [first, second]) = (Cli::new(), layouts.each_ref().map(|layout| layout.reference()));
    cli.pull(&[&first]);
    cli.pull(&[&second]);
    assert_eq!(cli.stored().len(), 3);

    assert_eq!(cli.stdout("image remove", &[&first]), "");
    cli.fails("image remove", &[&first], "not_found", "the cache has no image");
    assert_eq!(cli.stored().len(), 2);
    let table = cli.stdout("image list", &[]);
    let words = Vec::from_iter(table.split_whitespace());
    assert_eq!(
        words,
        ["NAME", "DIGEST", "SIZE", "ORIGIN", &second, &layouts[1].digest()[..19], "1.0MiB", "pulled"]
    );
    assert_eq!(cli.json("image remove", &[&second])["ok"], true);
    assert_eq!(cli.stored().len(), 0);
}

#[test]
fn the_least_recently_used_image_is_evicted_and_one_that_cannot_fit_is_refused() {
    let cli = Cli::new();
    let policy = format!("--policy={}", cli.write("small.toml", "[image]\ncache = \"2560KiB\"\n"));
    let layouts = ["a", "b", "c"].map(|file| Image::from_scratch().layer(megabyte(file)).build());
    for index in [0, 1, 0, 2] {
        cli.pull(&[&policy, &layouts[index].reference()]);
    }
    let mut kept = [layouts[0].reference(), layouts[2].reference()];
    kept.sort();
    assert_eq!((cli.listed(), cli.stored().len()), (kept.to_vec(), 2));

    let large = Image::from_scratch().layer(Layer::new().file("d", vec![b'x'; 3 << 20])).build();
    cli.fails("image pull", &[&policy, &large.reference()], "too_large", "image.cache");
    assert_eq!((cli.listed(), cli.stored().len()), (kept.to_vec(), 2));
}
