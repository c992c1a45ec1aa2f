//! What each route declares: where it runs in a cluster, how its caller is proved, and whether it
//! is audited. The role that it needs follows from its handler's extractor, in [`crate::auth`].

use utoipa_axum::router::UtoipaMethodRouter;

/// Each route with its handler and its part of the OpenAPI document.
pub(crate) type Routes = Vec<(Route, UtoipaMethodRouter)>;

/// Lists handlers, each with its [`Route`], or with its [`Place`] if the rest is as usual.
macro_rules! routes {
    ($($handler:ident: $route:expr),* $(,)?) => {
        vec![$(($route.into(), utoipa_axum::routes!($handler))),*]
    };
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub place: Place,
    pub proof: Proof,
    pub audit: Audit,
}

/// Where a gateway has a request answered. A single machine answers all of them itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The handler needs only the catalog, so the gateway runs it.
    Catalog,
    /// The gateway answers about itself, unless the request names a node.
    Gateway,
    /// Any node for a read, and one with room for anything else.
    AnyNode,
    /// All nodes. The lines of their replies are merged.
    EveryNode,
    /// The node that the request must name in its header.
    NamedNode,
    /// The best node for the sandbox that the body describes.
    Create,
    /// A node that can restore the checkpoint `{id}`.
    Checkpoint,
    /// The node that has the sandbox `{id}`.
    Sandbox(IfDown),
    /// As [`SANDBOX`], but a paused sandbox that its node cannot resume is first moved.
    Resume,
}

/// The place of most routes about one sandbox.
pub(crate) const SANDBOX: Place = Place::Sandbox(IfDown::Wait);

/// What a gateway does with a request about a sandbox whose node is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfDown {
    /// It waits until the sandbox has moved or ended.
    Wait,
    /// It has any node answer from the sandbox's record.
    Describe,
    /// It ends the sandbox itself.
    End,
}

/// How a request shows who is calling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proof {
    /// An API key in `X-API-Key`.
    Header,
    /// That, or a bearer token, which is the only header that Prometheus can take from a secret.
    HeaderOrBearer,
    /// The signature of an upload URL.
    SignedUrl,
    /// It has no API key. The handler is open to all, or checks a token of its own.
    None,
}

/// Which requests go into the audit log, besides those that are refused for their key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Audit {
    /// All but GET and HEAD. A trainer reads without end, and its reads would bury the rest.
    Changes,
    /// For a read that gives access to content.
    Always,
    /// For a POST that only reads.
    Never,
}

impl From<Place> for Route {
    fn from(place: Place) -> Self {
        Self { place, proof: Proof::Header, audit: Audit::Changes }
    }
}

impl Place {
    pub fn key(self, proof: Proof) -> Route {
        Route { proof, ..self.into() }
    }

    pub fn audit(self, audit: Audit) -> Route {
        Route { audit, ..self.into() }
    }
}
