//! Sending a request to every node, and merging the lines that they stream back.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use aenv_cluster::Fleet;
use aenv_control::{Kind, Result};
use aenv_types::{NodeId, Refusal};
use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::routing::{Front, Way};

const LOOK_EVERY: Duration = Duration::from_millis(200);

fn serving(fleet: &Fleet) -> BTreeSet<NodeId> {
    fleet.members().iter().filter(|(_, node)| node.is_serving()).map(|(id, _)| id.clone()).collect()
}

impl Front {
    /// The reply ends when a node's does, or when there is another node. The client then asks again.
    pub(super) async fn merge(&self, request: Request) -> Result<Response> {
        let (head, members) = (request.into_parts().0, self.fleet.members());
        let ask = async |id: NodeId| {
            let request = Request::from_parts(head.clone(), Body::empty());
            Some((id.clone(), self.send(Way::Node(members.get(&id)?.clone()), request).await.ok()?))
        };
        let (mut asked, mut bodies) = (BTreeSet::new(), Vec::new());
        for (id, reply) in
            join_all(serving(&self.fleet).into_iter().map(ask)).await.into_iter().flatten()
        {
            if !reply.status().is_success() {
                return Ok(reply);
            }
            let lines =
                StreamReader::new(reply.into_body().into_data_stream().map_err(io::Error::other))
                    .lines();
            let lines = stream::unfold(lines, async |mut lines| {
                Some((lines.next_line().await.ok().flatten(), lines))
            });
            bodies.push(lines.boxed());
            asked.insert(id);
        }
        if asked.is_empty() {
            return Err(Refusal::new(Kind::Down, "no node of the cluster answers"));
        }
        let fleet = self.fleet.clone();
        let grown = async move {
            while asked.is_superset(&serving(&fleet)) {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        };
        let lines = stream::select_all(bodies).scan((), |(), line| std::future::ready(line));
        let lines = lines.map(|line| io::Result::Ok(line + "\n")).take_until(grown);
        Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines))
            .into_response())
    }
}
