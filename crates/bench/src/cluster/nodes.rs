//! Nodes without guests. Each has a real lease and a real port, and a start makes the same queries
//! as on a real node. They share one process and its connections to the database.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use aenv_catalog::{
    BuildFilter, Catalog, DatabaseUrl, Enrolment, Holder, NewBuild, Owner, PageRequest,
    TemplateKind,
};
use aenv_cluster::{Identity, Lease};
use aenv_types::e2b::{NewSandbox, Started};
use aenv_types::fleet::Report;
use aenv_types::sandbox::{Sandbox, Settings, State};
use aenv_types::{
    BlobId, Cached, MIB, Machine, Manifest, NodeId, Platform, RuntimeKind, SandboxId, SnapshotId,
    Team, now, random_hex,
};
use anyhow::{Context, Result};
use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::json;
use tokio::net::TcpListener;

pub const TEMPLATE: &str = "simulated";
const MEMORY: u64 = 256 * 1024 * MIB;
const GUEST_BYTES: u64 = 256 * MIB;
const LEASE: Duration = Duration::from_secs(10);
const LEASE_CONNECTIONS: usize = 8;

pub async fn simulate(catalog: &Catalog, url: &DatabaseUrl, count: u32) -> Result<()> {
    let (cached, identity) = (add_template(catalog).await?, Identity::obtain(catalog).await?);
    let leases = Catalog::connect(url, LEASE_CONNECTIONS).await?;
    for n in 0..count {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (id, address) = (NodeId::random(), listener.local_addr()?.to_string());
        let node = Arc::new(Node { catalog: catalog.for_node(id.clone()), running: 0.into() });
        let enrolment = Enrolment { id, name: format!("simulated-{n}"), address, lease: LEASE };
        let lease = Lease::take(leases.clone(), identity.dialer.clone(), &enrolment).await?;
        let (reported, identity) = (Arc::clone(&node), identity.clone());
        lease.open(move || reported.report(cached)).await?;
        let answer = move |request| {
            let node = Arc::clone(&node);
            async move {
                let failed = |error| {
                    let body = json!({"message": format!("{error:#}")});
                    (StatusCode::INTERNAL_SERVER_ERROR, Json(body))
                };
                let started = node.create(request).await.map_err(failed);
                started.map(|started| (StatusCode::CREATED, Json(started))).into_response()
            }
        };
        tokio::spawn(async move { aenv_api::serve_members(listener, &identity, answer).await });
    }
    Ok(())
}

/// Publishes [`TEMPLATE`], and returns the summary of a cache that holds its layers.
async fn add_template(catalog: &Catalog) -> Result<Cached> {
    let manifest = Manifest {
        version: Manifest::VERSION,
        id: SnapshotId::random(),
        parent: None,
        machine: Machine::default(),
        defaults: Default::default(),
        disk: (0..8).map(|_| BlobId::random()).collect(),
        memory: None,
        drives: Vec::new(),
        prefetch: None,
    };
    catalog.snapshots.add(&manifest, "", &Holder::work()).await?;
    let new = NewBuild {
        owner: Owner { team: &Team::default(), may_change_shared: false },
        name: Some(TEMPLATE),
        tag: "default",
        kind: TemplateKind::Image,
        source: "",
        snapshot: &manifest.id,
    };
    catalog.templates.publish(&new).await?;
    Ok(Cached::of(&manifest.disk))
}

struct Node {
    catalog: Catalog,
    running: AtomicU32,
}

impl Node {
    fn report(&self, cached: Cached) -> Report {
        let running = self.running.load(Ordering::Relaxed);
        let memory_free = MEMORY.saturating_sub(u64::from(running) * GUEST_BYTES);
        Report {
            version: env!("CARGO_PKG_VERSION").into(),
            other_platforms: Vec::new(),
            platform: Platform {
                host: Default::default(),
                runtime: RuntimeKind::Firecracker,
                version: "simulated".into(),
                cpu: "none".into(),
            },
            cpus: 64,
            memory_total: MEMORY,
            memory_free,
            room: u32::try_from(memory_free / GUEST_BYTES).unwrap_or(u32::MAX),
            running,
            waiting: 0,
            cached,
        }
    }

    async fn create(&self, request: Request) -> Result<Started> {
        let body = axum::body::to_bytes(request.into_body(), usize::MAX).await?;
        let NewSandbox { template_id, timeout, metadata, .. } = serde_json::from_slice(&body)?;
        let (timeout, metadata) = (timeout.unwrap_or_default(), metadata.unwrap_or_default());
        let (template, tag) = (template_id.as_deref(), Some("default"));
        let filter = BuildFilter { template, tag, uncounted: true, ..Default::default() };
        let mut builds =
            self.catalog.templates.builds(&Team::default(), &filter, &PageRequest::ALL).await?;
        let build = builds.items.pop().context("the template has gone")?;
        let agent_token = Some(random_hex::<32>());
        let mut sandbox = Sandbox {
            id: SandboxId::random(),
            team: build.team,
            template: build.template,
            alias: build.name,
            state: State::Starting,
            snapshot: build.snapshot.manifest.id,
            machine: build.snapshot.manifest.machine,
            started_at: now(),
            end_at: now(),
            rollbacks: 0,
            returned_at: None,
            rolled_back_at: None,
            runtime: None,
            lineage: Default::default(),
            settings: Settings {
                metadata,
                timeout_seconds: timeout,
                agent_token,
                ..Settings::default()
            },
        };
        self.catalog.sandboxes.add(&sandbox, None).await?;
        (sandbox.state, sandbox.started_at) = (State::Running, now());
        sandbox.end_at = sandbox.started_at + Duration::from_secs(timeout.into());
        self.catalog.sandboxes.update(&sandbox).await?;
        self.running.fetch_add(1, Ordering::Relaxed);
        Ok(Started::of("", &sandbox))
    }
}
