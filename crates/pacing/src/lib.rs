//! A stream over another one, with a limit on how much is in flight each way.
//!
//! The host talks to a guest under gVisor through `runsc`'s port forwarding, whose connections
//! survive a checkpoint. That proxy loses bytes or crashes the guest if too many wait in it, and
//! closes both directions when one ends. It can also miss that the guest has written, until the guest
//! writes again. So the host and the agent both [`wrap`] it.
//!
//! A frame is a length of two bytes, and that many bytes. An empty one ends its direction.
#![forbid(unsafe_code)]

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::sleep;

#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// How many bytes of frames a side may have sent that are not yet acknowledged.
    most: usize,
    /// Whether it follows its last write with a [`NUDGE`], again and again until they are all answered.
    nudges: bool,
}

/// The proxy drops the rest of a write that its buffer of 1 MiB only partly takes.
pub const FROM_HOST: Window = Window { most: 48 * ACK_BYTES, nudges: false };
/// The proxy panics if more waits for it than the 16 KiB that it reads at once. It misses what
/// arrives just before it begins to wait, and on a busy host that moment can be long.
pub const FROM_GUEST: Window = Window { most: 2 * ACK_BYTES, nudges: true };

const HEAD_BYTES: usize = 2;
const FRAME_BYTES: usize = 16_000;
const ACK_BYTES: usize = 8000;
/// In place of a length, it acknowledges [`ACK_BYTES`].
const ACK: u16 = u16::MAX;
/// In place of a length, it acknowledges the empty frame. Closing before that could lose data.
const FINISHED: u16 = u16::MAX - 1;
/// In place of a length, it asks for an [`ECHO`], which proves that all before it has arrived.
const NUDGE: u16 = u16::MAX - 2;
const ECHO: u16 = u16::MAX - 3;
const NUDGE_AFTER: Duration = Duration::from_millis(100);
/// So many fit in the proxy beside a whole window and its acknowledgements.
const MOST_UNANSWERED: usize = 100;

/// Returns the stream, and the work that carries it over `wire` until both directions have ended.
/// If the wire breaks, the stream ends once `on_break` has.
pub fn wrap(
    wire: impl AsyncRead + AsyncWrite,
    window: Window,
    on_break: impl Future<Output = ()>,
) -> (DuplexStream, impl Future<Output = io::Result<()>>) {
    let (outer, mut inner) = tokio::io::duplex(4 * FRAME_BYTES);
    let work = async move {
        let carried = carry(&mut inner, wire, window).await;
        if carried.is_err() {
            on_break.await;
        }
        carried
    };
    (outer, work)
}

async fn carry(
    plain: &mut DuplexStream,
    wire: impl AsyncRead + AsyncWrite,
    Window { most, nudges }: Window,
) -> io::Result<()> {
    let ((mut plain_in, mut plain_out), (wire_in, mut wire_out)) =
        (tokio::io::split(plain), tokio::io::split(wire));
    let (window, finished) = (&Semaphore::new(most), &Notify::new());
    let (to_plain, mut received) = mpsc::unbounded_channel::<Vec<u8>>();
    // A peer that sends more than any window allows is cut off.
    let space = &Semaphore::new(FROM_HOST.most);
    let (frames, mut outgoing) = mpsc::unbounded_channel::<Vec<u8>>();
    let acks = frames.clone();
    let (may_nudge, echoes) = (&Semaphore::new(MOST_UNANSWERED), &Semaphore::new(0));

    let send = async move {
        let mut buffer = vec![0; FRAME_BYTES];
        loop {
            drop(window.acquire_many(64).await.map_err(io::Error::other)?);
            let room = FRAME_BYTES.min(window.available_permits() - HEAD_BYTES);
            let length = plain_in.read(&mut buffer[..room]).await?;
            window.forget_permits(HEAD_BYTES + length);
            let head = u16::try_from(length).map_err(io::Error::other)?.to_be_bytes();
            frames.send([&head, &buffer[..length]].concat()).map_err(io::Error::other)?;
            if length == 0 {
                finished.notified().await;
                return Ok(());
            }
        }
    };
    let deliver = async move {
        let mut owed = 0;
        loop {
            let bytes = received.recv().await.ok_or(ErrorKind::UnexpectedEof)?;
            if bytes.is_empty() {
                break;
            }
            plain_out.write_all(&bytes).await?;
            space.add_permits(HEAD_BYTES + bytes.len());
            owed += HEAD_BYTES + bytes.len();
            if owed >= ACK_BYTES {
                acks.send(ACK.to_be_bytes().repeat(owed / ACK_BYTES)).map_err(io::Error::other)?;
                owed %= ACK_BYTES;
            }
        }
        plain_out.shutdown().await?;
        acks.send(FINISHED.to_be_bytes().into()).map_err(io::Error::other)
    };
    let write = async {
        let (mut is_unsure, mut has_nudged) = (nudges, false);
        loop {
            tokio::select! {
                frame = outgoing.recv() => {
                    let Some(frame) = frame else { return Ok(()) };
                    wire_out.write_all(&frame).await?;
                    (is_unsure, has_nudged) = (nudges, false);
                }
                Ok(owed) = echoes.acquire() => {
                    owed.forget();
                    wire_out.write_u16(ECHO).await?;
                }
                () = sleep(NUDGE_AFTER), if is_unsure => {
                    is_unsure = !has_nudged || may_nudge.available_permits() < MOST_UNANSWERED;
                    if is_unsure && may_nudge.forget_permits(1) == 1 {
                        has_nudged = true;
                        wire_out.write_u16(NUDGE).await?;
                    }
                }
            }
        }
    };
    // It never waits for the reader of the stream, so acknowledgements always get through.
    let read = async move {
        let mut wire_in = BufReader::with_capacity(2 * FRAME_BYTES, wire_in);
        while let Ok(head) = wire_in.read_u16().await {
            match head {
                ACK if window.available_permits() < most => window.add_permits(ACK_BYTES),
                NUDGE if echoes.available_permits() < MOST_UNANSWERED => echoes.add_permits(1),
                ECHO if may_nudge.available_permits() < MOST_UNANSWERED => may_nudge.add_permits(1),
                FINISHED => finished.notify_one(),
                length => {
                    let (mut bytes, size) =
                        (vec![0; length.into()], HEAD_BYTES + usize::from(length));
                    let is_whole = bytes.len() <= FRAME_BYTES
                        && space.forget_permits(size) == size
                        && wire_in.read_exact(&mut bytes).await.is_ok();
                    if !is_whole || to_plain.send(bytes).is_err() {
                        break;
                    }
                }
            }
        }
        // Each of the others now ends, once it has done what it can.
        drop(to_plain);
        window.close();
        finished.notify_one();
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = read => never,
        done = async { tokio::try_join!(send, deliver, write) } => done.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    fn end(
        wire: DuplexStream,
        window: Window,
    ) -> (DuplexStream, tokio::task::JoinHandle<io::Result<()>>) {
        let (stream, work) = wrap(wire, window, async {});
        (stream, tokio::spawn(work))
    }

    #[tokio::test]
    async fn bytes_arrive_whole_and_each_direction_ends_by_itself() {
        let (near, far) = tokio::io::duplex(1000);
        let ((mut near, near_work), (mut far, far_work)) =
            (end(near, FROM_HOST), end(far, FROM_GUEST));
        let sent: Vec<u8> = (0..3_000_000_u32).map(|n| (n % 251) as u8).collect();
        let echo = async {
            let mut all = Vec::new();
            far.read_to_end(&mut all).await.unwrap();
            far.write_all(&all).await.unwrap();
            drop(far);
        };
        let ask = async {
            near.write_all(&sent).await.unwrap();
            near.shutdown().await.unwrap();
            let mut echoed = Vec::new();
            near.read_to_end(&mut echoed).await.unwrap();
            echoed
        };
        assert!(tokio::join!(echo, ask).1 == sent);
        near_work.await.unwrap().unwrap();
        far_work.await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn what_the_proxy_has_overlooked_arrives_although_the_guest_has_no_more_to_say() {
        let ((guest, mut inner), (mut outer, host)) =
            (tokio::io::duplex(1000), tokio::io::duplex(1000));
        let ((mut guest, _guests), (mut host, _hosts)) =
            (end(guest, FROM_GUEST), end(host, FROM_HOST));
        tokio::spawn(async move {
            let mut frame_and_more = [0; HEAD_BYTES + 5 + 1];
            inner.read_exact(&mut frame_and_more).await?;
            outer.write_all(&frame_and_more).await?;
            tokio::io::copy_bidirectional(&mut inner, &mut outer).await
        });
        let mut heard = [0; 5];
        for word in [b"first", b"later"] {
            guest.write_all(word).await.unwrap();
            timeout(Duration::from_secs(5), host.read_exact(&mut heard)).await.unwrap().unwrap();
            assert_eq!(&heard, word);
        }
    }

    #[tokio::test]
    async fn a_peer_that_acknowledges_nothing_is_sent_no_more_than_the_proxy_can_take() {
        for (window, limit) in [(FROM_HOST, 512 << 10), (FROM_GUEST, 16 << 10)] {
            let (near, mut far) = tokio::io::duplex(8 << 20);
            let (mut near, _work) = end(near, window);
            tokio::spawn(async move { near.write_all(&vec![1; 4 << 20]).await });
            far.read_exact(&mut vec![0; limit / 2]).await.unwrap();
            let (mut more, patience) = (vec![0; limit / 2], Duration::from_millis(250));
            assert!(timeout(patience, far.read_exact(&mut more)).await.is_err());
        }
    }
}
