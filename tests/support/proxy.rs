//! A loopback proxy whose connections can be delayed, stalled or cut.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread::spawn;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{free_port, sleep};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flow {
    /// With this delay in each direction.
    Open(Duration),
    Stalled,
    Cut,
}

impl Flow {
    pub const FREE: Self = Self::Open(Duration::ZERO);
}

pub struct Proxy {
    pub port: u16,
    flow: Arc<Mutex<Flow>>,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let proxy = Self { port: free_port(), flow: Arc::new(Mutex::new(Flow::FREE)) };
        let (listener, flow) = (TcpListener::bind(("127.0.0.1", proxy.port)).unwrap(), proxy.flow.clone());
        spawn(move || {
            for client in listener.incoming().flatten().filter(|_| *flow.lock() != Flow::Cut) {
                if let Ok(server) = TcpStream::connect(("127.0.0.1", target)) {
                    relay(client.try_clone().unwrap(), server.try_clone().unwrap(), flow.clone());
                    relay(server, client, flow.clone());
                }
            }
        });
        proxy
    }

    pub fn set(&self, flow: Flow) {
        *self.flow.lock() = flow;
    }
}

/// Reading and writing are apart, so that a delay does not limit the throughput.
fn relay(mut from: TcpStream, mut to: TcpStream, flow: Arc<Mutex<Flow>>) {
    let (sender, chunks) = mpsc::channel();
    to.set_nodelay(true).unwrap();
    spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now(), buffer[..length].to_vec()));
        }
    });
    spawn(move || {
        for (arrived, chunk) in chunks {
            while *flow.lock() == Flow::Stalled {
                sleep(0.005);
            }
            let Flow::Open(delay) = *flow.lock() else { break };
            std::thread::sleep(delay.saturating_sub(arrived.elapsed()));
            if to.write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
