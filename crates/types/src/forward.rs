//! Reverse port forwards, by which programs in a sandbox reach an address on a client's side.
//!
//! The guest's agent listens on the port and queues each connection. The client is told of it by a
//! [`Call`], and then takes it with a request of its own. So nothing ever dials the client.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// A stream of calls has an empty line at least this often.
pub const KEEPALIVE_SECONDS: u64 = 15;

/// It has either `sandbox` or `metadata`.
#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Forward {
    /// The port on the guest's loopback.
    pub port: u16,
    /// A sandbox's id. The forks that are made of it from now on have the port too.
    pub sandbox: Option<String>,
    /// `KEY=VALUE`, such as `run=NAME`. All present and future sandboxes with it have the port.
    pub metadata: Option<String>,
    /// The client had this forward and lost it. A sandbox that lacks the port gets a disturbance.
    #[serde(default)]
    pub again: bool,
}

/// Says that a connection is waiting in a sandbox. It is repeated until the connection is taken.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = ForwardedCall)]
pub struct Call {
    pub sandbox: String,
    /// If this is present, nothing is waiting, and it says why the sandbox does not have the port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}
