//! An object of which only the name, the labels and the version are read.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use kube::Resource;
use kube::core::ObjectMeta;
use serde::Deserialize;

/// kube's `PartialObjectMeta` would also build `managedFields`, which is most of each event.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Object")]
pub struct Named<K>(ObjectMeta, PhantomData<K>);

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    resource_version: Option<String>,
    uid: Option<String>,
    generation: Option<i64>,
}

impl<K> From<Object> for Named<K> {
    fn from(object: Object) -> Self {
        let Metadata { name, namespace, labels, resource_version, uid, generation } =
            object.metadata;
        Self(
            ObjectMeta {
                name,
                namespace,
                labels,
                resource_version,
                uid,
                generation,
                ..ObjectMeta::default()
            },
            PhantomData,
        )
    }
}

impl<K: Resource<DynamicType = ()>> Resource for Named<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn metadata_api() -> bool {
        true
    }

    fn kind(_: &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group(_: &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version(_: &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural(_: &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        &self.0
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.0
    }
}
