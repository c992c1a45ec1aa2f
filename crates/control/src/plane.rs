//! Builds the parts of this crate, and joins them for each caller.

use std::sync::Arc;

use aenv_builder::Builder;
use aenv_catalog::{Build, CatalogError};
use aenv_cluster::Fleet;
use aenv_node::Node;
use aenv_types::access::{Caller, Need};

use crate::access::require;
use crate::all_sandboxes::AllSandboxes;
use crate::attempts::Attempts;
use crate::builds::Builds;
use crate::captures::Captures;
use crate::checkpoints::Checkpoints;
use crate::cluster::Cluster;
use crate::contexts::Contexts;
use crate::copies::Copies;
use crate::flights::Flights;
use crate::history::History;
use crate::image_templates::{ImagePolicy, ImageTemplates};
use crate::images::Images;
use crate::jobs::{Busy, Jobs};
use crate::local_images::LocalImages;
use crate::pools::Pools;
use crate::records::Records;
use crate::runs::Runs;
use crate::sandboxes::Sandboxes;
use crate::secrets::Secrets;
use crate::sources::Sources;
use crate::starts::Starts;
use crate::storage::Storage;
use crate::tags::Tags;
use crate::templates::Templates;
use crate::volumes::{AllVolumes, Volumes};
use crate::{Result, upkeep};

/// A node's control plane, before anybody is known to be calling. Requests that bring a sandbox's
/// or a volume's own token use its fields, and all others go on to a [`Control`].
#[derive(Clone, Debug)]
pub struct ControlPlane {
    pub node: Node,
    pub sandboxes: AllSandboxes,
    pub volumes: AllVolumes,
    pub cluster: Cluster,
    builder: Arc<Builder>,
    busy: Busy,
    image_policy: ImagePolicy,
    /// The pulls and checks of tags that creates on this node are waiting for.
    image_flights: Flights<Build>,
}

/// The server as one caller sees it, in which what another team has does not exist.
#[derive(Debug)]
pub struct Control {
    pub records: Records,
    pub attempts: Attempts,
    pub templates: Templates,
    pub tags: Tags,
    pub contexts: Contexts,
    pub builds: Builds,
    pub images: Images,
    pub local_images: LocalImages,
    pub volumes: Volumes,
    pub sandboxes: Sandboxes,
    pub starts: Starts,
    pub captures: Captures,
    pub checkpoints: Checkpoints,
    pub copies: Copies,
    pub history: History,
    pub runs: Runs,
    pub secrets: Secrets,
    pub storage: Storage,
    pub pools: Pools,
}

impl ControlPlane {
    /// `fleet` is absent on a single machine.
    pub fn new(node: Node, fleet: Option<Fleet>, image_policy: ImagePolicy) -> Self {
        let (host, builder) = (node.host.clone(), Arc::new(Builder::new(&node)));
        let (catalog, builds) = (host.config.catalog.clone(), builder.builds.clone());
        let sandboxes = AllSandboxes {
            catalog: catalog.clone(),
            node: node.sandboxes.clone(),
            owners: Arc::default(),
        };
        let (volumes, all) = (AllVolumes { host: host.clone() }, sandboxes.clone());
        let cluster = Cluster { catalog, host, node: node.sandboxes.clone(), all, builds, fleet };
        let (busy, image_flights) = (Busy::default(), Flights::new());
        Self { node, sandboxes, volumes, cluster, builder, busy, image_policy, image_flights }
    }

    /// Resumes what the last stop paused, and begins the work that nobody asks for.
    pub async fn attend(&self) -> std::result::Result<(), CatalogError> {
        upkeep::begin(&self.node.host);
        self.node.attend().await
    }

    /// Gives the caller's view of the server, if its key has what the route needs.
    pub fn bind(&self, caller: Caller, need: Need) -> Result<Control> {
        require(&caller, need)?;
        let Self { node, sandboxes: all, cluster, builder, image_policy, image_flights, .. } = self;
        let Node { host, sandboxes: local, variants, inspector, .. } = node;
        let queue = &host.snapshots.queue;
        let records = &Records { caller: caller.into(), catalog: host.config.catalog.clone() };
        let jobs = &Jobs::new(records, &self.busy);
        let sources = &Sources::new(records, host);
        let attempts = Attempts::new(records, &builder.builds);
        let templates = Templates::new(records, &attempts, queue, &builder.builds);
        let contexts = Contexts::new(records, jobs, builder);
        let image_templates = ImageTemplates::new(
            records,
            jobs,
            sources,
            &templates,
            host,
            builder,
            image_policy,
            image_flights,
        );
        let volumes = Volumes::new(records, &self.volumes);
        let sandboxes = Sandboxes::new(records, local, all);
        Ok(Control {
            tags: Tags::new(records, &attempts, &templates, queue),
            builds: Builds::new(
                records, jobs, sources, &attempts, &templates, &contexts, host, queue, builder,
            ),
            images: Images::new(records, jobs, sources, &templates, builder),
            local_images: LocalImages::new(records, &templates, host),
            starts: Starts::new(
                records,
                &templates,
                &image_templates,
                &volumes,
                &sandboxes,
                variants,
                inspector,
                all,
            ),
            captures: Captures::new(records, &templates, &sandboxes, local, inspector, cluster),
            checkpoints: Checkpoints::new(
                records, jobs, &sandboxes, local, queue, inspector, cluster,
            ),
            copies: Copies::new(records, jobs, &sandboxes, builder, cluster),
            history: History::new(records, &sandboxes, local, cluster),
            runs: Runs::new(records, cluster, queue),
            secrets: Secrets::new(records, local),
            storage: Storage::new(records, jobs, &templates, &sandboxes, host, cluster),
            pools: Pools::new(records, &templates, variants, &node.pools),
            records: records.clone(),
            attempts,
            templates,
            contexts,
            volumes,
            sandboxes,
        })
    }
}
