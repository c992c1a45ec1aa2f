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
        let node = &self.node;
        let records = Records { caller: caller.into(), catalog: node.host.config.catalog.clone() };
        let jobs = Jobs::new(&records, &self.busy);
        let sources = Sources::new(&records, &node.host);
        let attempts = Attempts::new(&records, &self.builder.builds);
        let templates =
            Templates::new(&records, &attempts, &node.host.snapshots.queue, &self.builder.builds);
        let tags = Tags::new(&records, &attempts, &templates, &node.host.snapshots.queue);
        let contexts = Contexts::new(&records, &jobs, &self.builder);
        let builds = Builds::new(
            &records,
            &jobs,
            &sources,
            &attempts,
            &templates,
            &contexts,
            &node.host,
            &node.host.snapshots.queue,
            &self.builder,
        );
        let images = Images::new(&records, &jobs, &sources, &templates, &self.builder);
        let image_templates = ImageTemplates::new(
            &records,
            &jobs,
            &sources,
            &templates,
            &node.host,
            &self.builder,
            &self.builder.builds,
            &self.image_policy,
            &self.image_flights,
        );
        let volumes = Volumes::new(&records, &self.volumes);
        let sandboxes = Sandboxes::new(&records, &node.sandboxes, &self.sandboxes);
        let starts = Starts::new(
            &records,
            &templates,
            &image_templates,
            &volumes,
            &sandboxes,
            &node.variants,
            &node.inspector,
            &self.sandboxes,
        );
        let captures = Captures::new(
            &records,
            &templates,
            &sandboxes,
            &node.sandboxes,
            &node.inspector,
            &self.cluster,
        );
        let checkpoints = Checkpoints::new(
            &records,
            &jobs,
            &sandboxes,
            &node.sandboxes,
            &node.host.snapshots.queue,
            &node.inspector,
            &self.cluster,
        );
        let copies = Copies::new(&records, &jobs, &sandboxes, &self.builder, &self.cluster);
        let history = History::new(&records, &sandboxes, &node.sandboxes, &self.cluster);
        let runs = Runs::new(&records, &self.cluster);
        let secrets = Secrets::new(&records, &node.sandboxes);
        let storage =
            Storage::new(&records, &jobs, &templates, &sandboxes, &node.host, &self.cluster);
        let pools = Pools::new(&records, &templates, &node.variants, &node.pools);
        Ok(Control {
            records,
            attempts,
            templates,
            tags,
            contexts,
            builds,
            images,
            volumes,
            sandboxes,
            starts,
            captures,
            checkpoints,
            copies,
            history,
            runs,
            secrets,
            storage,
            pools,
        })
    }
}
