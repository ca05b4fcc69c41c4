//! Answers the guest's DNS. An allowed name that exists gets a synthetic IP, and no query is forwarded.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use airlock_common::locks::lock;
use airlock_common::text;
use hickory_proto::op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::audit::{Entry, Outcome};
use crate::dial;
use crate::policy::Target;
use crate::policy::rule::host_name;
use crate::rate_limit::MAX_QUERIES_PER_SECOND;
use crate::session::Session;
use crate::tcp::Stream;

pub const PORT: u16 = 53;
const TTL: u32 = 60;
const MAX_QUERY_BYTES: usize = 1232;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns a future of the response. If the query is refused at once, the error holds any response to send.
pub fn answer(
    session: &Arc<Session>,
    query: &[u8],
) -> Result<impl Future<Output = Option<Vec<u8>>> + use<>, Option<Vec<u8>>> {
    let query = Message::from_vec(&query[..query.len().min(MAX_QUERY_BYTES)]).map_err(|_| None)?;
    let ([question], MessageType::Query) = (&query.queries[..], query.metadata.message_type) else {
        return Err(None);
    };
    let question = question.clone();
    let header = query.metadata;
    if header.op_code != OpCode::Query || question.query_class != DNSClass::IN {
        return Err(response(&header, question, Err(ResponseCode::NotImp)));
    }
    if let Err(throttled) = session.dns_limiter.acquire(Instant::now()) {
        if throttled.should_log {
            session.record(
                entry(&question)
                    .denied(format_args!("there are over {MAX_QUERIES_PER_SECOND} queries a second")),
            );
        }
        return Err(response(&header, question, Err(ResponseCode::Refused)));
    }
    let session = session.clone();
    Ok(async move {
        let (entry, result) = look_up(&session, &question).await;
        session.record(entry);
        response(&header, question, result)
    })
}

type LookupResult = Result<Option<RData>, ResponseCode>;

fn entry(question: &Query) -> Entry {
    let name = question.name.to_ascii().to_ascii_lowercase();
    let host = text::line(name.trim_end_matches('.').as_bytes());
    Entry { kind: "lookup".into(), host, method: question.query_type.to_string(), ..Entry::default() }
}

async fn look_up(session: &Session, question: &Query) -> (Entry, LookupResult) {
    let entry = entry(question);
    let nxdomain = Err(ResponseCode::NXDomain);
    let Some(name) = host_name(&entry.host).filter(|name| !name.ends_with(".arpa")) else {
        return (entry.denied("it is not a host's name"), nxdomain);
    };
    let effective = session.egress.effective_policy();
    let entry = match effective.policy.check_lookup(&name) {
        Ok(rule) => entry.allowed(rule),
        // The name could carry data out, so it goes to no resolver until a connection to it is approved.
        Err(_) if effective.policy.may_ask_about(&name) => {
            let address =
                (question.query_type == RecordType::A).then(|| lock(&session.names).address_of(&name));
            return (entry.allowed("ask"), Ok(address.map(|address| RData::A(address.into()))));
        }
        Err(refusal) => {
            let wants_address = [RecordType::A, RecordType::AAAA].contains(&question.query_type);
            let needs = if wants_address { name } else { String::new() };
            return (Entry { needs, ..entry }.refused(&refusal), nxdomain);
        }
    };
    if question.query_type != RecordType::A {
        return (entry, Ok(None));
    }
    match dial::resolve(&effective.settings, &Target::Name(name.clone())).await {
        Ok(addresses) if addresses.is_empty() => (entry.failed("it has no address"), nxdomain),
        Ok(_) => (entry, Ok(Some(RData::A(lock(&session.names).address_of(&name).into())))),
        Err(error) => (entry.failed(error), Err(ResponseCode::ServFail)),
    }
}

fn response(query: &Metadata, question: Query, result: LookupResult) -> Option<Vec<u8>> {
    let mut message = Message::response(query.id, query.op_code);
    message.metadata = Metadata::response_from_request(query);
    message.metadata.recursion_available = true;
    match result {
        Ok(data) => {
            message.answers.extend(data.map(|data| Record::from_rdata(question.name.clone(), TTL, data)))
        }
        Err(code) => message.metadata.response_code = code,
    }
    message.queries.push(question);
    message.to_vec().ok()
}

/// Serves DNS over TCP, where each message has a length prefix.
pub async fn serve(session: Arc<Session>, mut stream: Stream) {
    while let Ok(Ok(())) = timeout(IDLE_TIMEOUT, exchange(&session, &mut stream)).await {}
    let _ = stream.shutdown().await;
}

async fn exchange(session: &Arc<Session>, stream: &mut Stream) -> io::Result<()> {
    let mut query = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut query).await?;
    let answer = match answer(session, &query) {
        Ok(pending) => pending.await,
        Err(refusal) => refusal,
    };
    let answer = answer.ok_or(io::ErrorKind::InvalidData)?;
    stream.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat()).await
}
