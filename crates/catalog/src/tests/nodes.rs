use std::time::Duration;

use aenv_types::fleet::NodeState;

use super::*;

async fn enrol(catalog: &Catalog, name: &str) -> Catalog {
    let (id, lease) = (NodeId::random(), Duration::from_secs(10));
    let node = Enrolment { id: id.clone(), name: name.into(), address: String::new(), lease };
    assert!(catalog.nodes.enrol(&node, "run").await.unwrap());
    catalog.for_node(id)
}

fn id(node: &Catalog) -> &NodeId {
    node.node().unwrap()
}

/// False if it has lost its lease.
async fn renew(node: &Catalog, number: i64, witnesses: &[&Catalog], after_break: bool) -> bool {
    let (state, witnesses) = (NodeState::Ready, witnesses.iter().map(|it| it.db.here()).collect());
    let renewal = Renewal { instance: "run", number, state, witnesses, after_break, report: None };
    node.nodes.renew(id(node), renewal).await.unwrap().is_some()
}

async fn pass_seconds(catalog: &Catalog, seconds: i64) {
    let age =
        sql("UPDATE nodes SET renewed_at = renewed_at - $1, steady_since = steady_since - $1");
    age.bind(seconds * 1_000_000).run(catalog.db.writer()).await.unwrap();
}

#[tokio::test]
async fn only_its_owner_changes_a_sandbox_until_that_is_dead() {
    let (catalog, _server) = postgres().await;
    let (owner, other, template) =
        (enrol(&catalog, "a").await, enrol(&catalog, "b").await, manifest(&[]));
    let _ = publish(&owner, "app", &template).await;
    let sandbox = running(&owner, &template).await;
    let assert_fenced = async |node: &Catalog| {
        let is_fenced = |error| matches!(error, CatalogError::Fenced(_));
        assert!(is_fenced(node.sandboxes.get_own(&sandbox.id).await.unwrap_err()));
        assert!(is_fenced(node.sandboxes.update(&sandbox).await.unwrap_err()));
        assert!(is_fenced(
            node.sandboxes.record_capture(&sandbox, &manifest(&[]), "", None).await.unwrap_err()
        ));
        assert!(is_fenced(
            node.sandboxes.remove(&sandbox.id, &end::End::Killed).await.unwrap_err()
        ));
    };
    assert_fenced(&other).await;
    assert!(!owner.owners.give(&sandbox.id, id(&other)).await.unwrap(), "it has a guest");

    pass_seconds(&catalog, 19).await;
    assert!(!catalog.nodes.declare_dead(id(&owner)).await.unwrap());
    assert!(!other.owners.take(id(&owner), &sandbox, &sandbox).await.unwrap());
    pass_seconds(&catalog, 2).await;
    assert!(catalog.nodes.declare_dead(id(&owner)).await.unwrap());
    assert!(other.owners.take(id(&owner), &sandbox, &sandbox).await.unwrap());

    assert_fenced(&owner).await;
    assert!(!renew(&owner, 1, &[], false).await);
}

#[tokio::test]
async fn a_dead_node_is_fenced_only_once_a_witness_has_been_steady_for_both_leases() {
    let (catalog, _server) = postgres().await;
    let (silent, witness) = (enrol(&catalog, "a").await, enrol(&catalog, "b").await);
    assert!(renew(&silent, 1, &[&witness], false).await);

    let mut fenced = Vec::new();
    for number in 1..=8 {
        pass_seconds(&catalog, 6).await;
        assert!(renew(&witness, number, &[], number == 3).await);
        catalog.nodes.declare_dead(id(&silent)).await.unwrap();
        catalog.nodes.fence().await.unwrap();
        fenced.push(catalog.nodes.list().await.unwrap().iter().any(|node| node.fenced));
    }
    assert_eq!(fenced, [false, false, false, false, false, false, true, true]);
}

#[tokio::test]
async fn starts_and_ends_on_many_nodes_free_a_deleted_template_exactly_once() {
    let (catalog, _server) = postgres().await;
    for _ in 0..10 {
        let blob = BlobId::random();
        let template = manifest(&[&blob]);
        let _ = publish(&catalog, "app", &template).await;
        let mut work = tokio::task::JoinSet::new();
        for _ in 0..6 {
            let node = catalog.for_node(NodeId::random());
            let sandbox = running(&node, &template).await;
            work.spawn(async move {
                node.sandboxes.remove(&sandbox.id, &end::End::Killed).await.unwrap()
            });
        }
        let gateway = catalog.clone();
        work.spawn(async move { remove(&gateway, "app").await });
        let freed = work.join_all().await.into_iter().flat_map(|garbage| garbage.unwrap().0);
        assert_eq!(Vec::from_iter(freed), [blob]);
    }
}
