//! The general path: hickory reads what the fast parser declined.
//!
//! It either makes an error reply, or writes the same query again in plain form for the pipeline. So no
//! answer is ever made here, and the two paths cannot disagree.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures_util::FutureExt;
use hickory_proto::op::{Edns, Header, HeaderCounts, Message, Metadata, OpCode, ResponseCode};
use hickory_proto::rr::{Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinEncodable, BinEncoder};
use hickory_server::net::NetError;
use hickory_server::net::runtime::{Time, TokioTime};
use hickory_server::net::xfer::Protocol as Transport;
use hickory_server::server::{Request, RequestHandler, ResponseHandler, ResponseInfo};
use hickory_server::zone_handler::{MessageResponse, MessageResponseBuilder, Queries};

use super::Arrival;
use crate::metrics::{Dropped, GLOBAL};
use crate::wire::{DEFAULT_DATAGRAM, Flags, Protocol, Query, read_u16};

#[derive(Debug, Clone)]
pub(super) enum Verdict {
    /// The query, in a form that the fast parser accepts.
    Plain(Vec<u8>),
    Error(Vec<u8>),
    Silence,
}

pub(super) fn examine(packet: &[u8], arrival: &Arrival) -> Verdict {
    // To answer a response could set two servers answering each other for ever.
    if read_u16(packet, 2).is_some_and(|flags| Flags(flags).has(Flags::QR)) {
        Dropped::Response.count();
        return Verdict::Silence;
    }
    let Ok(header) = Header::from_bytes(packet) else {
        Dropped::TooShort.count();
        return Verdict::Silence;
    };
    let transport = if arrival.protocol == Protocol::Udp { Transport::Udp } else { Transport::Tcp };
    let normalizer = Normalizer::default();
    if let Ok(request) = Request::from_bytes(packet.to_vec(), arrival.client, transport) {
        // The handler never waits, so it needs no runtime and no queue that a flood could fill.
        normalizer.handle_request::<_, TokioTime>(&request, normalizer.clone()).now_or_never();
    }
    normalizer.verdict.get().cloned().unwrap_or_else(|| unreadable(&header.metadata))
}

/// A reply of just a header.
fn unreadable(request: &Metadata) -> Verdict {
    let code =
        if request.op_code == OpCode::Query { ResponseCode::FormErr } else { ResponseCode::NotImp };
    let header = Header { metadata: rejection(request, code), counts: HeaderCounts::default() };
    header.to_bytes().map_or(Verdict::Silence, Verdict::Error)
}

fn rejection(request: &Metadata, code: ResponseCode) -> Metadata {
    let label = match code {
        ResponseCode::NotImp => "NOTIMP",
        ResponseCode::BADVERS => "BADVERS",
        ResponseCode::Refused => "REFUSED",
        _ => "FORMERR",
    };
    GLOBAL.rejected_queries.with_label_values(&[label]).inc();
    let mut metadata = Metadata::response_from_request(request);
    metadata.response_code = code;
    metadata
}

#[derive(Clone, Default)]
struct Normalizer {
    verdict: Arc<OnceLock<Verdict>>,
}

#[async_trait]
impl RequestHandler for Normalizer {
    async fn handle_request<R: ResponseHandler, T: Time>(
        &self,
        request: &Request,
        mut responder: R,
    ) -> ResponseInfo {
        let unanswered =
            Header { metadata: request.metadata, counts: HeaderCounts::default() }.into();
        let code = match plain_form(request) {
            Ok(packet) => {
                self.verdict.get_or_init(|| Verdict::Plain(packet));
                return unanswered;
            }
            Err(code) => code,
        };
        // Only one plain question is echoed, so that an error is never larger than its query.
        let echoes = request.queries.len() == 1
            && request.queries.as_bytes().len() == question_size(request);
        let Ok(none) =
            Queries::read(&mut hickory_proto::serialize::binary::BinDecoder::new(&[]), 0)
        else {
            return unanswered;
        };
        let edns = request.edns.as_ref().map(|asked| {
            let mut edns = Edns::new();
            edns.set_max_payload(DEFAULT_DATAGRAM).set_dnssec_ok(asked.flags().dnssec_ok);
            edns
        });
        let builder = MessageResponseBuilder::new(
            if echoes { &request.queries } else { &none },
            edns.as_ref(),
        );
        responder
            .send_response(builder.build_no_records(rejection(&request.metadata, code)))
            .await
            .unwrap_or(unanswered)
    }
}

/// The size of the first question without compression.
fn question_size(request: &Request) -> usize {
    let name = request.queries.queries()[0].original().name.iter();
    name.map(|label| label.len() + 1).sum::<usize>() + 5
}

fn plain_form(request: &Request) -> Result<Vec<u8>, ResponseCode> {
    let is_signature =
        |record: &Record| matches!(record.record_type(), RecordType::TSIG | RecordType::SIG);
    let question = match request.queries.queries() {
        // RFC 6891 section 6.1.3.
        _ if request.version() > 0 => return Err(ResponseCode::BADVERS),
        _ if request.metadata.op_code != OpCode::Query => return Err(ResponseCode::NotImp),
        // We have no keys, so we could neither check the query nor sign the reply.
        _ if request.signature.is_some() || request.additionals.iter().any(is_signature) => {
            return Err(ResponseCode::Refused);
        }
        [question] => question.original().clone(),
        // RFC 9619.
        _ => return Err(ResponseCode::FormErr),
    };
    let mut message = Message::query();
    message.metadata = request.metadata;
    message.edns = request.edns.clone();
    message.add_query(question);
    message
        .to_vec()
        .ok()
        .filter(|packet| Query::parse(packet).is_some())
        .ok_or(ResponseCode::FormErr)
}

#[async_trait]
impl ResponseHandler for Normalizer {
    async fn send_response<'a>(
        &mut self,
        response: MessageResponse<
            '_,
            'a,
            impl Iterator<Item = &'a Record> + Send + 'a,
            impl Iterator<Item = &'a Record> + Send + 'a,
            impl Iterator<Item = &'a Record> + Send + 'a,
            impl Iterator<Item = &'a Record> + Send + 'a,
        >,
    ) -> Result<ResponseInfo, NetError> {
        let mut reply = Vec::new();
        let info = response.destructive_emit(&mut BinEncoder::new(&mut reply))?;
        self.verdict.get_or_init(|| Verdict::Error(reply));
        Ok(info)
    }
}
