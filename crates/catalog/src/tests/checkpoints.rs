use aenv_types::checkpoint::{Checkpoint, CheckpointInfo};

use super::*;

/// Of a capture that has one layer of its own.
async fn take(
    catalog: &Catalog,
    sandbox: &mut Sandbox,
    name: Option<&str>,
) -> (Checkpoint, BlobId) {
    let layer = BlobId::random();
    let (capture, work) = (manifest(&[&layer]), Holder::work());
    catalog.snapshots.add(&capture, "boot", &work).await.unwrap();
    let id = CheckpointId::random();
    let mut new = Checkpoint {
        info: CheckpointInfo {
            parent: sandbox.lineage.checkpoint.replace(id.clone()),
            id,
            tree: sandbox.tree().clone(),
            sandbox: sandbox.id.clone(),
            name: name.map(Into::into),
            labels: [].into(),
            created_at: now(),
        },
        team: sandbox.team.clone(),
        snapshot: capture.id,
        template: sandbox.template.clone(),
        alias: None,
        settings: Settings::default(),
    };
    catalog.checkpoints.add(&mut new, sandbox).await.unwrap();
    assert_eq!(catalog.holds.release(&work).await.unwrap(), Garbage::default());
    (new, layer)
}

pub(super) async fn checkpoints_keep_their_layers_until_they_expire(catalog: Catalog) {
    let template = manifest(&[]);
    let _ = publish(&catalog, "app", &template).await;
    let mut sandbox = running(&catalog, &template).await;
    let (root, root_layer) = take(&catalog, &mut sandbox, Some("root")).await;
    let (_, unnamed_layer) = take(&catalog, &mut sandbox, None).await;
    let (tip, tip_layer) = take(&catalog, &mut sandbox, Some("tip")).await;

    let (earlier, later) = (now(), now() + chrono::TimeDelta::hours(1));
    assert_eq!(catalog.checkpoints.expire(later).await.unwrap(), Garbage::default());
    let _ = catalog.sandboxes.remove(&sandbox.id, &end::End::Killed).await.unwrap();
    assert_eq!(catalog.checkpoints.expire(earlier).await.unwrap(), Garbage::default());
    assert_eq!(catalog.checkpoints.expire(later).await.unwrap(), Garbage(vec![unnamed_layer]));
    let tip = catalog.checkpoints.get(&tip.team, &tip.info.id).await.unwrap().unwrap();
    assert_eq!(tip.info.parent.as_ref(), Some(&root.info.id));

    let (_, garbage) =
        catalog.checkpoints.remove_subtree(&sandbox.id, &root.info.id).await.unwrap();
    assert!(
        garbage.0.len() == 2 && garbage.0.contains(&root_layer) && garbage.0.contains(&tip_layer)
    );
}
