//! Reverse port forwards.

use aenv_types::forward::{Call, Forward};
use reqwest::{Method, Upgraded, header};

use crate::client::encode;
use crate::reply::Lines;
use crate::{Client, Error, Result};

/// The connections that guests make to a forwarded port. Dropping it ends the forward.
#[derive(Debug)]
pub struct Calls(Lines);

impl Calls {
    /// After an error, ask for the forward again. Connections wait in their guests meanwhile.
    pub async fn next(&mut self) -> Result<Call> {
        self.0.next().await
    }
}

impl Client {
    /// Returns once the sandboxes that are running listen on the port.
    pub async fn forward(&self, forward: &Forward) -> Result<Calls> {
        let request = self.keyed(Method::GET, "/aenv/v1/forwards").query(forward);
        Ok(Calls(Lines::new(self.send(request).await?)))
    }

    /// Takes a connection that a [`Call`] has told of. The status is 409 if it has been taken.
    pub async fn take_call(&self, sandbox: &str, port: u16) -> Result<Upgraded> {
        self.upgrade(&format!("/aenv/v1/sandboxes/{}/calls/{port}", encode(sandbox))).await
    }

    pub(crate) async fn upgrade(&self, path: &str) -> Result<Upgraded> {
        let request = self.keyed(Method::GET, path).header(header::CONNECTION, "upgrade");
        self.send(request.header(header::UPGRADE, "tcp"))
            .await?
            .upgrade()
            .await
            .map_err(Error::broken)
    }
}
