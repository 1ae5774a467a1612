"""ODF's FlatBuffers schema as data, which drives the codec.

A table lists its fields in slot order as ``name:type``; a union takes two slots. ``?`` marks an optional field and
``[...]`` a vector. The order of every list here is part of the format.
"""

from __future__ import annotations

from typing import NamedTuple

_PLAIN_TYPES = "Bool Date Float16 Float32 Float64 Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Null String"

_TABLES = {
    "Manifest": "kind:i64 version:i32 content:bytes",
    "MetadataBlock": "systemTime:time prevBlockHash:hash? sequenceNumber:u64 event:MetadataEvent",
    # Data
    "AddData": "prevCheckpoint:hash? prevOffset:u64? newData:DataSlice? newCheckpoint:Checkpoint? newWatermark:time?"
    " newSourceState:SourceState? extra:ExtraAttributes?",
    "ExecuteTransform": "queryInputs:[ExecuteTransformInput] prevCheckpoint:hash? prevOffset:u64? newData:DataSlice?"
    " newCheckpoint:Checkpoint? newWatermark:time?",
    "ExecuteTransformInput": "datasetId:did prevBlockHash:hash? newBlockHash:hash? prevOffset:u64? newOffset:u64?",
    "DataSlice": "logicalHash:hash physicalHash:hash offsetInterval:OffsetInterval size:u64",
    "OffsetInterval": "start:u64 end:u64",
    "Checkpoint": "physicalHash:hash size:u64",
    "SourceState": "sourceName:str kind:str value:str",
    "ExtraAttributes": "entries:str",
    # Descriptions
    "Seed": "datasetId:did datasetKind:DatasetKind",
    "SetVocab": "offsetColumn:str? operationTypeColumn:str? systemTimeColumn:str? eventTimeColumn:str?",
    "SetAttachments": "attachments:Attachments",
    "AttachmentsEmbedded": "items:[AttachmentEmbedded]",
    "AttachmentEmbedded": "path:str content:str",
    "SetInfo": "description:str? keywords:[str]?",
    "SetLicense": "shortName:str name:str spdxId:str? websiteUrl:str",
    # Schemas
    "SetDataSchema": "rawArrowSchema:base64? schema:DataSchema?",
    "DataSchema": "fields:[DataField] extra:ExtraAttributes?",
    "DataField": "name:str type:DataType extra:ExtraAttributes?",
    "DataTypeBinary": "fixedLength:u64?",
    "DataTypeDecimal": "precision:u32 scale:i32",
    "DataTypeDuration": "unit:TimeUnit?",
    "DataTypeList": "itemType:DataType fixedLength:u64?",
    "DataTypeMap": "keyType:DataType valueType:DataType keysSorted:bool?",
    "DataTypeOption": "inner:DataType",
    "DataTypeStruct": "fields:[DataField]",
    "DataTypeTime": "unit:TimeUnit?",
    "DataTypeTimestamp": "unit:TimeUnit? timezone:str?",
    **{f"DataType{name}": "" for name in _PLAIN_TYPES.split()},
    # Transforms
    "SetTransform": "inputs:[TransformInput] transform:Transform",
    "TransformInput": "datasetRef:str alias:str?",
    "TransformSql": "engine:str version:str? query:str? queries:[SqlQueryStep]? temporalTables:[TemporalTable]?",
    "SqlQueryStep": "alias:str? query:str",
    "TemporalTable": "name:str primaryKey:[str]",
    # Sources, which kamu keeps in the chain
    "SetPollingSource": "fetch:FetchStep prepare:[PrepStepWrapper]? read:ReadStep preprocess:Transform?"
    " merge:MergeStrategy",
    "AddPushSource": "sourceName:str read:ReadStep preprocess:Transform? merge:MergeStrategy",
    "DisablePushSource": "sourceName:str",
    "DisablePollingSource": "",
    "FetchStepUrl": "url:str eventTime:EventTimeSource? cache:SourceCaching? headers:[RequestHeader]?",
    "FetchStepFilesGlob": "path:str eventTime:EventTimeSource? cache:SourceCaching? order:SourceOrdering?",
    "FetchStepContainer": "image:str command:[str]? args:[str]? env:[EnvVar]?",
    "FetchStepMqtt": "host:str port:i32 username:str? password:str? topics:[MqttTopicSubscription]",
    "FetchStepEthereumLogs": "chainId:u64? nodeUrl:str? filter:str? signature:str?",
    "RequestHeader": "name:str value:str",
    "EnvVar": "name:str value:str?",
    "MqttTopicSubscription": "path:str qos:MqttQos?",
    "EventTimeSourceFromMetadata": "",
    "EventTimeSourceFromPath": "pattern:str timestampFormat:str?",
    "EventTimeSourceFromSystemTime": "",
    "SourceCachingForever": "",
    "PrepStepWrapper": "value:PrepStep",
    "PrepStepDecompress": "format:CompressionFormat subPath:str?",
    "PrepStepPipe": "command:[str]",
    "ReadStepCsv": "ddlSchema:[str]? separator:str? encoding:str? quote:str? escape:str? header:bool? inferSchema:bool?"
    " nullValue:str? dateFormat:str? timestampFormat:str? schema:DataSchema?",
    "ReadStepGeoJson": "ddlSchema:[str]? schema:DataSchema?",
    "ReadStepEsriShapefile": "ddlSchema:[str]? subPath:str? schema:DataSchema?",
    "ReadStepParquet": "ddlSchema:[str]? schema:DataSchema?",
    "ReadStepJson": "subPath:str? ddlSchema:[str]? dateFormat:str? encoding:str? timestampFormat:str?"
    " schema:DataSchema?",
    "ReadStepNdJson": "ddlSchema:[str]? dateFormat:str? encoding:str? timestampFormat:str? schema:DataSchema?",
    "ReadStepNdGeoJson": "ddlSchema:[str]? schema:DataSchema?",
    "MergeStrategyAppend": "",
    "MergeStrategyLedger": "primaryKey:[str]",
    "MergeStrategySnapshot": "primaryKey:[str] compareColumns:[str]?",
    "MergeStrategyChangelogStream": "primaryKey:[str]",
    "MergeStrategyUpsertStream": "primaryKey:[str]",
}

_UNIONS = {
    "MetadataEvent": "AddData ExecuteTransform Seed SetPollingSource SetTransform SetVocab SetAttachments SetInfo"
    " SetLicense SetDataSchema AddPushSource DisablePushSource DisablePollingSource",
    "FetchStep": "Url FilesGlob Container Mqtt EthereumLogs",
    "EventTimeSource": "FromMetadata FromPath FromSystemTime",
    "SourceCaching": "Forever",
    "PrepStep": "Decompress Pipe",
    "ReadStep": "Csv GeoJson EsriShapefile Parquet Json NdJson NdGeoJson",
    "DataType": "Binary Bool Date Decimal Duration Float16 Float32 Float64 Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32"
    " UInt64 List Map Null Option Struct Time Timestamp String",
    "Transform": "Sql",
    "MergeStrategy": "Append Ledger Snapshot ChangelogStream UpsertStream",
    "Attachments": "Embedded",
}


class Field(NamedTuple):
    name: str
    type: str
    slot: int
    optional: bool
    vector: bool


# A variant's tag is its position, from 1.
UNIONS = {name: variants.split() for name, variants in _UNIONS.items()}

ENUMS = {
    "DatasetKind": ("i32", ["Root", "Derivative"]),
    "SourceOrdering": ("i32", ["ByEventTime", "ByName"]),
    "MqttQos": ("i32", ["AtMostOnce", "AtLeastOnce", "ExactlyOnce"]),
    "CompressionFormat": ("i32", ["Gzip", "Zip"]),
    "TimeUnit": ("i16", ["Second", "Millisecond", "Microsecond", "Nanosecond"]),
}


def variant_table(union: str, variant: str) -> str:
    return variant if union == "MetadataEvent" else union + variant


def _fields(declaration: str) -> list[Field]:
    fields, slot = [], 0
    for entry in declaration.split():
        name, spelling = entry.split(":")
        type_ = spelling.strip("[]?")
        fields.append(Field(name, type_, slot, optional=spelling.endswith("?"), vector=spelling.startswith("[")))
        slot += 2 if type_ in UNIONS else 1
    return fields


TABLES = {name: _fields(declaration) for name, declaration in _TABLES.items()}
