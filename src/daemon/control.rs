//! The daemon's end of the control socket: a request as one line of JSON, and then messages, one a line.

use std::sync::Arc;

use anyhow::Result;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use super::reload::Reloader;
use crate::engine::Engine;
use crate::ops::{Message, Reporter, Request};
use crate::time::{self, SECOND};
use crate::whitelist::MAX_FILE_BYTES;

pub async fn serve(socket: UnixListener, engine: Arc<Engine>, reloader: Arc<Reloader>) -> Result<()> {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            accepted = socket.accept() => match accepted {
                Ok((stream, _)) => drop(clients.spawn(answer(stream, engine.clone(), reloader.clone()))),
                // Out of descriptors, most likely, which passes.
                Err(_) => time::sleep(SECOND / 10).await,
            },
            Some(_) = clients.join_next() => {}
        }
    }
}

async fn answer(mut stream: UnixStream, engine: Arc<Engine>, reloader: Arc<Reloader>) -> Result<()> {
    let (input, mut output) = stream.split();
    let (mut input, mut line) = (BufReader::new(input.take(2 * MAX_FILE_BYTES)), Vec::new());
    input.read_until(b'\n', &mut line).await?;
    let request = serde_json::from_slice::<Request>(&std::mem::take(&mut line));
    let (reporter, mut progress) = Reporter::new();
    let may_be_abandoned = request.as_ref().is_ok_and(Request::is_long);
    let work = async move {
        let request = request.map_err(|_| anyhow::anyhow!("the daemon is another version of keepwarm. Restart it"))?;
        let _ = tokio::time::timeout(
            time::duration(if request.is_long() { 30 * SECOND } else { 3 * SECOND }),
            reloader.settle(),
        )
        .await;
        request.run(&engine, &reporter).await
    };
    // A task of its own, so that a change is never left half made when its client goes.
    let mut work = tokio::spawn(work);
    let _abandon = may_be_abandoned.then(|| AbortOnDrop(work.abort_handle()));
    loop {
        let (message, is_last) = tokio::select! {
            result = &mut work => (Message::from(result?), true),
            Ok(()) = progress.changed() => (Message::Progress(progress.borrow().clone()), false),
            _ = input.read_u8() => return Ok(()),
        };
        output.write_all(&[serde_json::to_vec(&message)?, b"\n".to_vec()].concat()).await?;
        if is_last {
            return Ok(());
        }
    }
}

pub struct AbortOnDrop(pub tokio::task::AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
