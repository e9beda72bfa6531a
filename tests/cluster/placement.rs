//! Where new work goes.

use serde_json::json;

use crate::Backends;
use crate::client::{sh, with};
use crate::setup::{both, tenant};
use crate::support::wait_until;
use crate::test_images::busybox;
use crate::test_images::registry::{Auth, Registry};

#[test]
fn a_full_node_passes_a_run_to_one_that_has_room() {
    let Some(cluster) = Backends::if_installed() else { return };
    let [full, other] = ["host.max_concurrent = 1", ""].map(|own| cluster.node(own, &both("")));
    let acme = full.client("acme");
    let _running = acme.occupy("/v1/run");
    assert_eq!([full.metric("utilization"), other.metric("commands")], [1.0, 0.0]);
    assert_eq!(acme.run(sh("echo there")).stdout(), "there\n");
    let judged =
        acme.post("/v1/judge", json!({"command": ["cat"], "cases": [{"stdin": "x".repeat(100_000)}]}));
    assert_eq!(judged.json(200)["verdict"], "accepted");
    assert_eq!(other.audit(2).len(), 2);
    let (connection, sleeper) = acme.occupy("/v1/run");
    drop(connection);
    wait_until("the other node kills it", || sleeper.count() == 0);
}

#[test]
fn one_clients_sandboxes_are_spread_and_a_full_cluster_refuses_more() {
    let Some(cluster) = Backends::if_installed() else { return };
    let nodes =
        cluster.nodes::<2>(&format!("host.max_sandboxes = 12\n{}", tenant("acme", "max_sandboxes = 100")));
    let make = |count| {
        (0..count).for_each(|_| drop(nodes[0].client("acme").sandbox(json!({}))));
        nodes.each_ref().map(|node| node.metric("sandboxes"))
    };
    assert_eq!([make(9), make(4), make(11)], [[9.0, 0.0], [11.0, 2.0], [12.0, 12.0]]);
    nodes[0].client("acme").post("/v1/sandboxes", json!({})).over_quota("cap of 12 sandboxes");
}

#[test]
fn a_tenant_that_has_its_share_of_one_node_gets_sandboxes_on_another() {
    let Some(cluster) = Backends::if_installed() else { return };
    let nodes = cluster.nodes::<2>(&format!("host.max_sandboxes = 4\n{}", both("")));
    (0..4).for_each(|_| drop(nodes[0].client("acme").sandbox(json!({}))));
    assert_eq!(nodes.each_ref().map(|node| node.metric("sandboxes")), [2.0; 2]);
}

#[test]
fn work_goes_where_its_image_is_and_a_sandbox_takes_its_image_along() {
    let Some(cluster) = Backends::if_installed() else { return };
    let (Some(registry), Some(layout)) = (Registry::start(Auth::None), busybox()) else { return };
    let image = registry.push(&layout, "app:1");
    let [mut holder, other] = cluster.nodes(&both(&format!("images = ['{}/*']", registry.address)));
    let job = with(sh("true"), json!({"image": image}));
    holder.client("acme").run(job.clone()).stdout();
    wait_until("the others know", || cluster.sql("SELECT sum(cardinality(images)) FROM nodes") == "1");
    let acme = other.client("acme");
    acme.run(job.clone()).stdout();
    let sandbox = acme.sandbox(json!({"image": image}));
    acme.exec(&sandbox, sh("echo moved > /tmp/file; cp /tmp/file file")).stdout();
    // Another tenant has a cache of its own, so its run has no reason to go there.
    other.client("bolt").run(job).stdout();
    assert_eq!([holder.audit(3).len(), other.audit(1).len()], [3, 1]);
    holder.signal(rustix::process::Signal::TERM);
    holder.wait();
    assert_eq!(acme.exec(&sandbox, sh("cat file")).stdout(), "moved\n");
}
