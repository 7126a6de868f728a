//! The short form of `bench/run soak`.

use bench::soak::{Options, run};
use testbed::namespace::isolated;

#[test]
#[ignore = "needs etcd kube-apiserver nft nsd namespaces"]
fn every_fault_at_once_causes_no_wrong_answer_loss_or_growth() {
    isolated(|| {
        let options = Options { duration: 25, seed: Some(1) };
        if let Err(account) = run(&options, &crate::site().binary) {
            panic!("{account}");
        }
    });
}
