//! Choosing a request's node, and choosing again for as long as nothing has been done.

use std::time::{Duration, Instant};

use aenv_cluster::{Demand, Directory, Fate, Fleet, Location, Member};
use aenv_control::access::{Gate, require};
use aenv_control::{End, Kind, Result};
use aenv_types::access::{Caller, Need};
use aenv_types::fleet::NODE_HEADER;
use aenv_types::peers::Call;
use aenv_types::sandbox::Sandbox;
use aenv_types::{Refusal, SandboxId};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use super::demands::Demands;
use super::metrics::Metrics;
use super::relay::{Outgoing, Relay, Unsent};
use crate::error::ApiError;
use crate::own;
use crate::route::{IfDown, Place};

/// Long enough for a node to restart or be taken for dead, and under the SDKs' 60 s.
const PATIENCE: Duration = Duration::from_secs(45);
const LONGEST_REST: Duration = Duration::from_millis(500);
const FRESH: Duration = Duration::from_millis(200);
const GIVE_LIMIT: Duration = Duration::from_secs(600);

pub(super) enum Way {
    /// With `may_move`, a paused sandbox that its node cannot resume is moved to one that can.
    Sandbox {
        id: SandboxId,
        if_down: IfDown,
        may_move: bool,
    },
    /// A new sandbox with these needs.
    New(Demand),
    /// It may keep its node busy, as a build does.
    Work,
    Any,
    Node(Member),
}

enum Step {
    Send(Member),
    Wait(Refusal),
    Reply(Response),
}

pub(super) fn not_for_one_node() -> ApiError {
    ApiError::invalid(format!("a sandbox's request goes to its own node; leave out {NODE_HEADER}"))
}

pub(super) fn needs_a_node(request: &Request) -> ApiError {
    let refused = request.extensions().get().and_then(|it| require(it, Need::Admin).err());
    let unnamed = ApiError::invalid("this route is about one node of the cluster");
    refused.map_or_else(|| unnamed.hint(format!("name it in the header {NODE_HEADER}")), Into::into)
}

fn down(node: &Member, why: &str) -> Refusal {
    Refusal::new(Kind::Down, format!("node {} is down, and {why}", node.entry.name))
}

/// Whether the request may change this sandbox.
fn is_owners(head: &Parts, sandbox: &Sandbox) -> bool {
    head.extensions.get::<Caller>().is_some_and(|it| it.team == sandbox.team && it.may(Need::Use))
}

/// Sends requests to nodes.
pub(super) struct Front {
    pub gate: Gate,
    pub fleet: Fleet,
    pub directory: Directory,
    pub demands: Demands,
    pub relay: Relay,
    pub metrics: Metrics,
}

impl Front {
    /// The node that the request names. That takes an admin's key, except for reading metrics.
    pub(super) fn pinned(
        &self,
        place: Place,
        request: &Request,
    ) -> crate::error::Result<Option<Member>> {
        let Some((name, caller)) =
            request.headers().get(NODE_HEADER).zip(request.extensions().get())
        else {
            return Ok(None);
        };
        require(caller, if place == Place::Gateway { Need::Watch } else { Need::Admin })?;
        own::nodes::named(&self.fleet, &String::from_utf8_lossy(name.as_bytes())).map(Some)
    }

    pub(super) async fn send(&self, way: Way, request: Request) -> Result<Response> {
        let (mut outgoing, began) = (Outgoing::new(request), Instant::now());
        if let (Way::Sandbox { id, .. }, false) = (&way, outgoing.body.will_fit()) {
            // It cannot be sent twice, so it must not go where the sandbox once was.
            self.directory.forget(id);
        }
        let mut may_move = matches!(way, Way::Sandbox { may_move: true, .. });
        loop {
            let why = match self.step(&way, &outgoing.head).await? {
                Step::Reply(response) => return Ok(response),
                Step::Wait(why) => why,
                Step::Send(node) => {
                    let is_full = may_move && !node.has_room_for(&Demand::default());
                    if is_full && self.move_paused(&way, &outgoing.head, &mut may_move).await? {
                        continue;
                    }
                    match self.relay.send(&node, &mut outgoing).await {
                        // Its node may be unable to load its memory.
                        Ok(response) if may_move && response.status() == StatusCode::CONFLICT => {
                            if self.move_paused(&way, &outgoing.head, &mut may_move).await? {
                                continue;
                            }
                            return Ok(response);
                        }
                        Ok(response) => return Ok(response),
                        Err(Unsent::Broken(why)) => {
                            let why = format!(
                                "node {} failed during the request: {why}",
                                node.entry.name
                            );
                            return Err(Refusal::new(Kind::Fault, why));
                        }
                        Err(Unsent::Refused(_))
                            if began.elapsed() < PATIENCE && outgoing.body.is_whole() =>
                        {
                            if matches!(way, Way::New(_) | Way::Work | Way::Any) {
                                node.shun();
                            }
                            down(&node, "is stopping")
                        }
                        Err(Unsent::Refused(response)) => return Ok(*response),
                        Err(Unsent::Unreachable(why)) => {
                            node.shun();
                            down(&node, &why)
                        }
                    }
                }
            };
            if began.elapsed() > PATIENCE
                || !outgoing.body.is_whole()
                || matches!(way, Way::Node(_))
            {
                return Err(why);
            }
            self.metrics.retries.inc();
            if let Way::Sandbox { id, .. } = &way {
                self.directory.forget(id);
            }
            tokio::time::sleep((began.elapsed() / 8).min(LONGEST_REST)).await;
        }
    }

    async fn step(&self, way: &Way, head: &Parts) -> Result<Step> {
        let (fleet, nothing) = (&self.fleet, Demand::default());
        let choose = || match way {
            Way::Node(node) => Some(node.clone()),
            // A node that it does not fit says why.
            Way::New(demand) => {
                fleet.place(demand, 1, None).or_else(|| fleet.place(&nothing, 1, None))
            }
            Way::Work => fleet.place(&nothing, 1, None).or_else(|| fleet.any()),
            Way::Any | Way::Sandbox { .. } => fleet.any(),
        };
        if let Way::Sandbox { id, if_down, .. } = way {
            match self.directory.find(id).await? {
                Location::On(node) => return Ok(Step::Send(node)),
                Location::Ending => {
                    return Ok(Step::Wait(Refusal::new(Kind::Down, "its node has died")));
                }
                Location::Stranded(node, sandbox) => {
                    if let Some(step) = self.stranded(&node, &sandbox, *if_down, head).await? {
                        return Ok(step);
                    }
                }
                Location::Nowhere => {}
            }
        }
        self.metrics.placements.inc_by(matches!(way, Way::New(_)).into());
        if let Some(node) = choose() {
            return Ok(Step::Send(node));
        }
        fleet.read(FRESH).await?;
        let none = Refusal::new(Kind::Down, "no node of the cluster is ready for this")
            .hint("`aenv node list` shows them all");
        let is_coming = fleet.members().values().any(|it| it.is_live() && !it.entry.drained);
        match choose() {
            Some(node) => Ok(Step::Send(node)),
            None if is_coming => Ok(Step::Wait(none)),
            None => Err(none),
        }
    }

    /// `None` if any node can answer, as it only describes the sandbox or refuses the caller.
    async fn stranded(
        &self,
        node: &Member,
        sandbox: &Sandbox,
        if_down: IfDown,
        head: &Parts,
    ) -> Result<Option<Step>> {
        let (is_keyed, is_owners) =
            (head.extensions.get::<Caller>().is_some(), is_owners(head, sandbox));
        if is_keyed && (!is_owners || if_down == IfDown::Describe) {
            return Ok(None);
        }
        if if_down == IfDown::End
            && is_owners
            && self.fleet.end(node, sandbox, &End::Killed).await?
        {
            return Ok(Some(Step::Reply(StatusCode::NO_CONTENT.into_response())));
        }
        match self.fleet.settle(node, sandbox, is_owners && !head.method.is_safe()).await? {
            Fate::Settled => Ok(Some(Step::Wait(down(node, "the sandbox is moving")))),
            Fate::Waits(why) if sandbox.pause().is_none() => Ok(Some(Step::Wait(down(node, why)))),
            Fate::Waits(why) => Err(down(node, why)
                .hint("start that node again, or give it up with `aenv node remove`")),
        }
    }

    /// Has a paused sandbox that its node cannot resume moved to one that can. It tries once.
    async fn move_paused(&self, way: &Way, head: &Parts, may_move: &mut bool) -> Result<bool> {
        let (Way::Sandbox { id, .. }, catalog) = (way, self.fleet.catalog()) else {
            return Ok(false);
        };
        *may_move = false;
        let Some((sandbox, Some(owner))) = catalog.owners.of(id).await? else {
            return Ok(false);
        };
        let Some(snapshot) = catalog.snapshots.get(&sandbox.snapshot).await? else {
            return Ok(false);
        };
        let demand = Demand::of(&snapshot.manifest, true);
        let from = self.fleet.members().get(&owner).cloned().filter(|from| {
            is_owners(head, &sandbox) && sandbox.pause().is_some() && !from.has_room_for(&demand)
        });
        let Some(from) = from else { return Ok(false) };
        let Some(to) = self.fleet.place(&demand, 1, Some(&owner)) else { return Ok(false) };
        let call = Call::Give { sandbox: sandbox.id, to: to.entry.id.clone() };
        // If it stays, its own node has the last word.
        let given: std::result::Result<Result<()>, _> =
            self.fleet.ask(&from, &call, GIVE_LIMIT).await;
        self.directory.forget(id);
        Ok(matches!(given, Ok(Ok(()))))
    }
}
