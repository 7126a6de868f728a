use std::sync::LazyLock;

use proptest::prelude::*;
use sidecar_dns::internals::Query;
use testbed::dns::{self, RData, Record, ResponseCode, rdata};

use super::checks::query::{Handled, Server};
use super::{generate, seeded};

pub static SERVER: LazyLock<Server> = LazyLock::new(Server::default);

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn valid_queries_take_the_fast_path_and_agree_with_hickory(query in generate::query()) {
        let packet = dns::encode(&query);
        prop_assert!(Query::parse(&packet).is_some());
        if let Handled::Reply(reply) = SERVER.check(&packet) {
            let reply = dns::decode(&reply);
            prop_assert_ne!(reply.metadata.response_code, ResponseCode::FormErr);
            prop_assert_eq!(reply.queries, query.queries);
        }
    }

    #[test]
    fn an_extra_record_changes_the_path_but_not_the_reply(mut query in generate::query()) {
        let plain = SERVER.check(&dns::encode(&query));
        let name = query.queries[0].name.clone();
        query.add_additional(Record::from_rdata(name, 0, RData::A(rdata::A::new(192, 0, 2, 9))));
        let packet = dns::encode(&query);
        prop_assert!(Query::parse(&packet).is_none());
        prop_assert_eq!(SERVER.check(&packet), plain);
    }

    #[test]
    fn a_query_cut_short_is_never_served(query in generate::query(), cut: prop::sample::Index) {
        let packet = dns::encode(&query);
        let length = cut.index(packet.len());
        match SERVER.check(&packet[..length]) {
            Handled::Reply(reply) => {
                prop_assert_eq!(dns::decode(&reply).metadata.response_code, ResponseCode::FormErr);
            }
            other => prop_assert_eq!((other, length < 12), (Handled::Silence, true)),
        }
    }
}
