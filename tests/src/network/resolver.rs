//! The upstream DNS server. It remembers every name that it was asked for.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record};
use tokio::net::UdpSocket;

pub struct Resolver {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
}

#[derive(Default)]
struct Zone {
    addresses: HashMap<String, IpAddr>,
    asked: Vec<String>,
}

impl Resolver {
    pub(super) async fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        let zone = Arc::<Mutex<Zone>>::default();
        let shared = zone.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 4096];
            while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
                let reply = shared.lock().unwrap().answer(Message::from_vec(&buffer[..length]).unwrap());
                socket.send_to(&reply.to_vec().unwrap(), client).await.unwrap();
            }
        });
        Self { address, zone }
    }

    pub fn point(&self, name: &str, address: &str) {
        self.zone.lock().unwrap().addresses.insert(name.into(), address.parse().unwrap());
    }

    /// Returns the names that were queried, sorted and without repeats.
    pub fn asked(&self) -> Vec<String> {
        let mut names = self.zone.lock().unwrap().asked.clone();
        names.sort();
        names.dedup();
        names
    }
}

impl Zone {
    /// Its answers have a TTL of 0, so a change is seen at once.
    fn answer(&mut self, request: Message) -> Message {
        let query = request.queries[0].clone();
        let name = query.name().to_ascii().trim_end_matches('.').to_lowercase();
        let by_default = name.ends_with(".test").then_some(Ipv4Addr::LOCALHOST.into());
        let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
        reply.metadata.recursion_available = true;
        match self.addresses.get(&name).copied().or(by_default).map(RData::from) {
            Some(data) if data.record_type() == query.query_type() => {
                reply.add_answer(Record::from_rdata(query.name().clone(), 0, data));
            }
            Some(_) => {}
            None => reply.metadata.response_code = ResponseCode::NXDomain,
        }
        self.asked.push(name);
        reply.add_query(query);
        reply
    }
}
