mod checkpoints;
mod nodes;

use aenv_harness::Postgres;
use aenv_types::sandbox::{Pause, Sandbox, Settings, State};
use aenv_types::*;

use self::checkpoints::checkpoints_keep_their_layers_until_they_expire;
use crate::database::sql;
use crate::*;

async fn sqlite() -> (Catalog, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    (Catalog::open(&dir.path().join("catalog.db")).await.unwrap(), dir)
}

async fn postgres() -> (Catalog, Postgres) {
    let server = Postgres::start().await;
    (Catalog::connect(&server.url().parse().unwrap(), 8).await.unwrap(), server)
}

macro_rules! on_both {
    ($($test:ident,)*) => {$(
        mod $test {
            #[tokio::test]
            async fn on_sqlite() {
                let (catalog, _dir) = super::sqlite().await;
                super::$test(catalog).await;
            }

            #[tokio::test]
            async fn on_postgresql() {
                let (catalog, _server) = super::postgres().await;
                super::$test(catalog.for_node(aenv_types::NodeId::random())).await;
            }
        }
    )*};
}

on_both! {
    a_name_that_moves_leaves_old_sandboxes_their_layers,
    the_previous_generation_stays_until_the_next_is_synced,
    what_another_boot_left_unsynced_is_torn,
    pages_give_each_sandbox_once_and_pass_over_a_damaged_one,
    the_last_stored_generation_outlives_those_that_are_only_synced,
    a_merged_run_lives_as_long_as_its_top_layer,
    a_templates_own_expiry_comes_before_the_servers,
    checkpoints_keep_their_layers_until_they_expire,
    a_build_is_updated_however_its_record_was_encoded,
}

fn manifest(disk: &[&BlobId]) -> Manifest {
    Manifest {
        drives: Vec::new(),
        prefetch: None,
        version: Manifest::VERSION,
        id: SnapshotId::random(),
        parent: None,
        machine: Machine::default(),
        defaults: Defaults::default(),
        disk: disk.iter().copied().cloned().collect(),
        memory: None,
    }
}

async fn publish(catalog: &Catalog, name: &str, manifest: &Manifest) -> Garbage {
    let work = Holder::work();
    catalog.snapshots.add(manifest, "boot", &work).await.unwrap();
    let kind = TemplateKind::Image;
    let owner = Owner { team: &Team::default(), may_change_shared: false };
    let new = NewBuild {
        owner,
        name: Some(name),
        tag: "default",
        kind,
        source: "",
        snapshot: &manifest.id,
    };
    let Published::As(_, garbage) = catalog.templates.publish(&new).await.unwrap() else {
        panic!()
    };
    assert_eq!(catalog.holds.release(&work).await.unwrap(), Garbage::default());
    garbage
}

async fn remove(catalog: &Catalog, name: &str) -> Option<Garbage> {
    let filter = BuildFilter { template: Some(name), ..BuildFilter::default() };
    let found =
        catalog.templates.builds(&Team::default(), &filter, &PageRequest::ALL).await.unwrap();
    catalog.templates.remove_tags(&found.items.first()?.template, None).await.unwrap()
}

async fn running(catalog: &Catalog, from: &Manifest) -> Sandbox {
    let sandbox = Sandbox {
        id: SandboxId::random(),
        template: TemplateId::random(),
        team: Team::default(),
        alias: None,
        rollbacks: 0,
        returned_at: None,
        rolled_back_at: None,
        runtime: None,
        lineage: Default::default(),
        state: State::Running,
        snapshot: from.id.clone(),
        machine: from.machine,
        started_at: now(),
        end_at: now(),
        settings: Settings::default(),
    };
    assert_eq!(catalog.sandboxes.add(&sandbox, None).await.unwrap(), Admission::Added);
    sandbox
}

async fn a_name_that_moves_leaves_old_sandboxes_their_layers(catalog: Catalog) {
    let [shared, old, new] = [(); 3].map(|()| BlobId::random());
    let first = manifest(&[&shared, &old]);
    let _ = publish(&catalog, "app", &first).await;
    let sandbox = running(&catalog, &first).await;

    assert_eq!(publish(&catalog, "app", &manifest(&[&shared, &new])).await, Garbage::default());
    assert_eq!(
        catalog.sandboxes.remove(&sandbox.id, &end::End::Killed).await.unwrap(),
        Some(Garbage(vec![old]))
    );
    assert_eq!(remove(&catalog, "app").await.unwrap().0.len(), 2);
    assert_eq!(remove(&catalog, "app").await, None);
}

async fn the_previous_generation_stays_until_the_next_is_synced(catalog: Catalog) {
    let [old, new] = [(); 2].map(|()| BlobId::random());
    let (first, second) = (manifest(&[&old]), manifest(&[&new]));
    let _ = publish(&catalog, "app", &first).await;
    let mut sandbox = running(&catalog, &first).await;
    let _ = remove(&catalog, "app").await;

    sandbox.state =
        State::Paused(Pause { at: now(), memory: false, by_shutdown: false, asleep: false });
    catalog.sandboxes.record_capture(&sandbox, &second, "boot", None).await.unwrap();
    assert!(catalog.snapshots.get(&first.id).await.unwrap().is_some());
    assert_eq!(catalog.snapshots.mark_synced(&second.id).await.unwrap(), Garbage(vec![old]));
}

async fn what_another_boot_left_unsynced_is_torn(catalog: Catalog) {
    let snapshot = manifest(&[]);
    let _ = publish(&catalog, "app", &snapshot).await;
    assert_eq!(
        catalog.snapshots.unsynced("boot").await.unwrap(),
        std::slice::from_ref(&snapshot.id)
    );
    assert_eq!(catalog.snapshots.unsynced("next boot").await.unwrap(), []);
    assert_eq!(catalog.snapshots.get(&snapshot.id).await.unwrap().unwrap().level, Level::Torn);
}

async fn pages_give_each_sandbox_once_and_pass_over_a_damaged_one(catalog: Catalog) {
    let snapshot = manifest(&[]);
    let _ = publish(&catalog, "app", &snapshot).await;
    let mut ids = Vec::new();
    for _ in 0..7 {
        ids.insert(0, running(&catalog, &snapshot).await.id);
    }
    let damage = sql("UPDATE sandboxes SET record = '{' WHERE id = $1");
    damage.bind(ids.remove(2).as_str()).run(catalog.db.writer()).await.unwrap();

    let mut request = PageRequest { order: Order::NewestFirst, after: None, limit: 3 };
    let mut listed = Vec::new();
    loop {
        let page = catalog
            .sandboxes
            .list(&Team::default(), &SandboxFilter::default(), &request)
            .await
            .unwrap();
        listed.extend(page.items.into_iter().map(|sandbox| sandbox.id));
        let Some(next) = page.next else { break };
        request.after = Some(next.to_string().parse().unwrap());
    }
    assert_eq!(listed, ids);
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let (catalog, dir) = sqlite().await;
    sql("PRAGMA user_version = 999").run(catalog.db.writer()).await.unwrap();
    catalog.close().await;
    let error = Catalog::open(&dir.path().join("catalog.db")).await.unwrap_err();
    assert!(matches!(error, OpenError::TooNew { found: 999, .. }));

    let (catalog, server) = postgres().await;
    sql("INSERT INTO versions VALUES (999)").run(catalog.db.writer()).await.unwrap();
    let error = Catalog::connect(&server.url().parse().unwrap(), 1).await.unwrap_err();
    assert!(matches!(error, OpenError::TooNew { found: 999, .. }));
}

#[tokio::test]
async fn a_catalog_whose_migration_differs_is_refused() {
    let change = sql("UPDATE migrations SET checksum = '' WHERE version = 2");
    let ((file, dir), (shared, server)) = (sqlite().await, postgres().await);
    change.clone().run(file.db.writer()).await.unwrap();
    change.run(shared.db.writer()).await.unwrap();

    for opened in [
        Catalog::open(&dir.path().join("catalog.db")).await,
        Catalog::connect(&server.url().parse().unwrap(), 1).await,
    ] {
        assert!(matches!(opened, Err(OpenError::OtherMigration { version: 2, .. })));
    }
}

async fn a_build_is_updated_however_its_record_was_encoded(catalog: Catalog) {
    let owner = Owner { team: &Team::default(), may_change_shared: false };
    let old =
        catalog.attempts.add(owner, "app", Vec::new(), Machine::default()).await.unwrap().unwrap();
    sql("UPDATE attempts SET record = record || ' '").run(catalog.db.writer()).await.unwrap();
    let new = Attempt { state: build::State::Building, ..old.clone() };

    assert!(catalog.attempts.update(&old, &new).await.unwrap());
    assert!(!catalog.attempts.update(&old, &new).await.unwrap());
}

async fn store(catalog: &Catalog, manifest: &Manifest) -> Garbage {
    for blob in catalog.uploads.missing_of(&manifest.id).await.unwrap() {
        assert_eq!(catalog.uploads.mark_stored(&manifest.id).await.unwrap(), None);
        assert!(catalog.uploads.add(&blob, 1).await.unwrap());
    }
    catalog.uploads.mark_stored(&manifest.id).await.unwrap().unwrap()
}

async fn the_last_stored_generation_outlives_those_that_are_only_synced(catalog: Catalog) {
    let blobs = [(); 3].map(|()| BlobId::random());
    let [first, second, third] = blobs.each_ref().map(|blob| manifest(&[blob]));
    let [stored, skipped, _] = blobs;
    let _ = publish(&catalog, "app", &first).await;
    let _ = catalog.snapshots.mark_synced(&first.id).await.unwrap();
    let _ = store(&catalog, &first).await;
    let mut sandbox = running(&catalog, &first).await;
    let _ = remove(&catalog, "app").await;

    sandbox.state =
        State::Paused(Pause { at: now(), memory: false, by_shutdown: false, asleep: false });
    catalog.sandboxes.record_capture(&sandbox, &second, "boot", None).await.unwrap();
    assert_eq!(catalog.snapshots.mark_synced(&second.id).await.unwrap(), Garbage::default());
    sandbox.snapshot = third.id.clone();
    catalog.sandboxes.record_capture(&sandbox, &third, "boot", None).await.unwrap();
    assert_eq!(catalog.snapshots.mark_synced(&third.id).await.unwrap(), Garbage(vec![skipped]));

    assert_eq!(
        catalog.holds.needed_by(&stored).await.unwrap(),
        [format!("sandbox {}", sandbox.id)]
    );
    assert_eq!(store(&catalog, &third).await, Garbage(vec![stored.clone()]));
    assert_eq!(catalog.uploads.abandoned().await.unwrap(), [stored]);
    let levels = catalog
        .snapshots
        .sandbox_levels(&sandbox.team, &[sandbox.id.clone(), SandboxId::random()])
        .await
        .unwrap();
    assert_eq!(levels, [(sandbox.id, Level::Stored)].into());
}

async fn a_merged_run_lives_as_long_as_its_top_layer(catalog: Catalog) {
    let [image, low, top, merged] = [(); 4].map(|()| BlobId::random());
    let template = manifest(&[&image]);
    let _ = publish(&catalog, "app", &template).await;
    let sandbox = running(&catalog, &template).await;
    catalog
        .sandboxes
        .record_capture(&sandbox, &manifest(&[&image, &low, &top]), "boot", None)
        .await
        .unwrap();

    let run = [low, top.clone()];
    catalog.results.remember_merged(&run, &merged, 1).await.unwrap();
    assert_eq!(catalog.results.merged(&run).await.unwrap(), Some(merged.clone()));
    let tiers = catalog.results.tiers(&[image, merged.clone(), top]).await.unwrap();
    assert_eq!(tiers, [None, Some(1), Some(0)]);

    assert!(
        catalog
            .sandboxes
            .remove(&sandbox.id, &end::End::Killed)
            .await
            .unwrap()
            .unwrap()
            .0
            .contains(&merged)
    );
    assert_eq!(catalog.results.merged(&run).await.unwrap(), None);
    assert!(!catalog.holds.hold_living(&Holder::work(), &run).await.unwrap());
}

async fn a_templates_own_expiry_comes_before_the_servers(catalog: Catalog) {
    for name in ["brief", "kept", "usual"] {
        let _ = publish(&catalog, name, &manifest(&[])).await;
    }
    let expired = async |usual, seconds| {
        let then = now() + chrono::TimeDelta::seconds(seconds);
        let mut expired = catalog.templates.expired(usual, then).await.unwrap();
        expired.sort_by_key(|(_, name)| name.clone());
        expired
    };
    let all = expired(Some(100), 100).await;
    catalog.templates.set_expiry(&all[0].0, storage::Expiry::AfterSeconds(50)).await.unwrap();
    catalog.templates.set_expiry(&all[1].0, storage::Expiry::Never).await.unwrap();

    assert_eq!(expired(Some(100), 0).await, []);
    assert_eq!(expired(Some(100), 50).await, all[..1]);
    assert_eq!(expired(None, 1000).await, all[..1]);
    assert_eq!(expired(Some(100), 1000).await, [all[0].clone(), all[2].clone()]);
}
