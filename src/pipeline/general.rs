//! The general path: hickory-server reads what the fast parser declined, and writes the error replies.
//!
//! Any other query is written again in plain form for the pipeline. So no answer is ever made here, and the two
//! paths cannot disagree.

use hickory_proto::op::{Edns, Header, HeaderCounts, Message, Metadata, OpCode, ResponseCode};
use hickory_proto::rr::{Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder, BinEncodable, BinEncoder};
use hickory_server::net::xfer::Protocol as Transport;
use hickory_server::server::Request;
use hickory_server::zone_handler::{MessageResponseBuilder, Queries};

use super::Arrival;
use crate::metrics::{Dropped, GLOBAL};
use crate::wire::{DEFAULT_DATAGRAM, Flags, Protocol, Query, read_u16};

/// Returns the query in a form that the fast parser accepts. `Err` holds the error reply, if one is to be sent.
pub(super) fn plain_query(packet: &[u8], arrival: &Arrival) -> Result<Vec<u8>, Option<Vec<u8>>> {
    // To answer a response could set two servers answering each other for ever.
    if read_u16(packet, 2).is_some_and(|flags| Flags(flags).has(Flags::QR)) {
        Dropped::Response.count();
        return Err(None);
    }
    let Ok(header) = Header::from_bytes(packet) else {
        Dropped::TooShort.count();
        return Err(None);
    };
    let transport = if arrival.protocol == Protocol::Udp { Transport::Udp } else { Transport::Tcp };
    let request = Request::from_bytes(packet.to_vec(), arrival.client, transport);
    let request = request.map_err(|_| unreadable(&header.metadata))?;
    plain_form(&request).map_err(|code| error_reply(&request, code))
}

/// A reply of just a header.
fn unreadable(request: &Metadata) -> Option<Vec<u8>> {
    let code =
        if request.op_code == OpCode::Query { ResponseCode::FormErr } else { ResponseCode::NotImp };
    Header { metadata: rejection(request, code), counts: HeaderCounts::default() }.to_bytes().ok()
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

fn error_reply(request: &Request, code: ResponseCode) -> Option<Vec<u8>> {
    // Only one plain question is echoed, so that an error is never larger than its query.
    let echoes =
        request.queries.len() == 1 && request.queries.as_bytes().len() == question_size(request);
    let none = Queries::read(&mut BinDecoder::new(&[]), 0).ok()?;
    let edns = request.edns.as_ref().map(|asked| {
        let mut edns = Edns::new();
        edns.set_max_payload(DEFAULT_DATAGRAM).set_dnssec_ok(asked.flags().dnssec_ok);
        edns
    });
    let builder =
        MessageResponseBuilder::new(if echoes { &request.queries } else { &none }, edns.as_ref());
    let mut reply = Vec::new();
    let response = builder.build_no_records(rejection(&request.metadata, code));
    response.destructive_emit(&mut BinEncoder::new(&mut reply)).ok()?;
    Some(reply)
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
        // The server has no keys, so it could neither verify the query nor sign the reply.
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
