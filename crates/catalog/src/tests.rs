use aenv_types::sandbox::{Pause, Sandbox, Settings, State};
use aenv_types::*;

use crate::*;

async fn catalog() -> (Catalog, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    (Catalog::open(&dir.path().join("catalog.db")).await.unwrap(), dir)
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
    catalog.add_snapshot(manifest, "boot", &work).await.unwrap();
    let kind = TemplateKind::Image;
    let new =
        NewBuild { name: Some(name), tag: "default", kind, source: "", snapshot: &manifest.id };
    let Published::As(_, garbage) = catalog.publish(&new).await.unwrap() else { panic!() };
    assert_eq!(catalog.release(&work).await.unwrap(), Garbage::default());
    garbage
}

async fn running(catalog: &Catalog, from: &Manifest) -> Sandbox {
    let sandbox = Sandbox {
        id: SandboxId::random(),
        template: TemplateId::random(),
        alias: None,
        state: State::Running,
        snapshot: from.id.clone(),
        machine: from.machine,
        started_at: now(),
        end_at: now(),
        settings: Settings::default(),
    };
    assert_eq!(catalog.add_sandbox(&sandbox, None).await.unwrap(), Admission::Added);
    sandbox
}

#[tokio::test]
async fn a_name_that_moves_leaves_old_sandboxes_their_layers() {
    let (catalog, _dir) = catalog().await;
    let [shared, old, new] = [(); 3].map(|()| BlobId::random());
    let first = manifest(&[&shared, &old]);
    let _ = publish(&catalog, "app", &first).await;
    let sandbox = running(&catalog, &first).await;

    assert_eq!(publish(&catalog, "app", &manifest(&[&shared, &new])).await, Garbage::default());
    assert_eq!(catalog.remove_sandbox(&sandbox.id).await.unwrap(), Some(Garbage(vec![old])));
    assert_eq!(catalog.remove_tags("app", None).await.unwrap().unwrap().0.len(), 2);
    assert_eq!(catalog.remove_tags("app", None).await.unwrap(), None);
}

#[tokio::test]
async fn the_previous_generation_stays_until_the_next_is_synced() {
    let (catalog, _dir) = catalog().await;
    let [old, new] = [(); 2].map(|()| BlobId::random());
    let (first, second) = (manifest(&[&old]), manifest(&[&new]));
    let _ = publish(&catalog, "app", &first).await;
    let mut sandbox = running(&catalog, &first).await;
    let _ = catalog.remove_tags("app", None).await.unwrap();

    sandbox.state =
        State::Paused(Pause { at: now(), memory: false, by_shutdown: false, asleep: false });
    catalog.record_capture(&sandbox, &second, "boot", None).await.unwrap();
    assert!(catalog.snapshot(&first.id).await.unwrap().is_some());
    assert_eq!(catalog.mark_synced(&second.id).await.unwrap(), Garbage(vec![old]));
}

#[tokio::test]
async fn what_another_boot_left_unsynced_is_torn() {
    let (catalog, _dir) = catalog().await;
    let snapshot = manifest(&[]);
    let _ = publish(&catalog, "app", &snapshot).await;
    assert_eq!(
        catalog.unsynced_snapshots("boot").await.unwrap(),
        std::slice::from_ref(&snapshot.id)
    );
    assert_eq!(catalog.unsynced_snapshots("next boot").await.unwrap(), []);
    assert_eq!(catalog.snapshot(&snapshot.id).await.unwrap().unwrap().level, Level::Torn);
}

#[tokio::test]
async fn pages_give_each_sandbox_once_and_pass_over_a_damaged_one() {
    let (catalog, _dir) = catalog().await;
    let snapshot = manifest(&[]);
    let _ = publish(&catalog, "app", &snapshot).await;
    let mut ids = Vec::new();
    for _ in 0..7 {
        ids.insert(0, running(&catalog, &snapshot).await.id);
    }
    let damage = sqlx::query("UPDATE sandboxes SET record = '{' WHERE id = $1");
    damage.bind(ids.remove(2).as_str()).execute(catalog.writer()).await.unwrap();

    let mut request = PageRequest { order: Order::NewestFirst, after: None, limit: 3 };
    let mut listed = Vec::new();
    loop {
        let page = catalog.sandboxes(&SandboxFilter::default(), &request).await.unwrap();
        listed.extend(page.items.into_iter().map(|sandbox| sandbox.id));
        let Some(next) = page.next else { break };
        request.after = Some(next.to_string().parse().unwrap());
    }
    assert_eq!(listed, ids);
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let (catalog, dir) = catalog().await;
    sqlx::raw_sql("PRAGMA user_version = 999").execute(catalog.writer()).await.unwrap();
    catalog.close().await;
    let error = Catalog::open(&dir.path().join("catalog.db")).await.unwrap_err();
    assert!(matches!(error, OpenError::TooNew { found: 999, .. }));
}
