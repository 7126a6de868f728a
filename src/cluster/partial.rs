//! Objects of which only a part is read, so that a large one takes little memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use kube::Resource;
use kube::core::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// An object of the kind `K`, cut down to some of its metadata and the part `P`.
#[derive(Clone, Debug)]
pub struct Partial<K, P> {
    metadata: ObjectMeta,
    pub part: P,
    kind: PhantomData<K>,
}

pub trait Part: Sized {
    /// The fields that are parsed.
    type Object: DeserializeOwned;
    /// Whether the API server may leave out everything but the metadata.
    const IS_IN_METADATA: bool;

    fn split(object: Self::Object) -> (ObjectMeta, Self);
}

impl<'de, K, P: Part> Deserialize<'de> for Partial<K, P> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (metadata, part) = P::split(P::Object::deserialize(input)?);
        Ok(Self { metadata, part, kind: PhantomData })
    }
}

/// An object of which only the name, the labels and the version are read. kube's `PartialObjectMeta` would also build
/// `managedFields`, which is most of each event.
pub type Named<K> = Partial<K, ()>;

#[derive(Deserialize)]
pub struct Object {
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

impl Part for () {
    type Object = Object;
    const IS_IN_METADATA: bool = true;

    fn split(object: Object) -> (ObjectMeta, ()) {
        let Metadata { name, namespace, labels, resource_version, uid, generation } =
            object.metadata;
        let rest = ObjectMeta::default();
        (ObjectMeta { name, namespace, labels, resource_version, uid, generation, ..rest }, ())
    }
}

impl<K: Resource<DynamicType = ()>, P: Part> Resource for Partial<K, P> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn metadata_api() -> bool {
        P::IS_IN_METADATA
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
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
