"""Lists gRPC methods, fields and enum values, from .proto files or from a running supervisor."""

import os

import grpc
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_tools import protoc


def compile_folder(folder):
    """The descriptors of the folder's .proto files."""
    output = folder / "descriptors.bin"
    files = [path.name for path in folder.glob("*.proto")]
    assert protoc.main(["protoc", f"--proto_path={folder}", f"--descriptor_set_out={output}", *files]) == 0
    return FileDescriptorSet.FromString(output.read_bytes()).file


def reflect(home):
    """The descriptors that the home's supervisor serves."""
    # Going through a descriptor keeps the socket's path under the limit of 108 bytes.
    folder = os.open(home, os.O_PATH)
    options = [("grpc.default_authority", "localhost")]
    try:
        with grpc.insecure_channel(f"unix:/proc/self/fd/{folder}/airlock.sock", options) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            files = [database.FindFileContainingSymbol(service) for service in database.get_services()]
            for file in files:
                files += map(database.FindFileByName, set(file.dependency) - {known.name for known in files})
            return files
    finally:
        os.close(folder)


def describe_field(message, field):
    kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
    if field.proto3_optional:
        return f"optional {kind}"
    if field.HasField("oneof_index"):
        return f"{kind} in oneof {message.oneof_decl[field.oneof_index].name}"
    return f"repeated {kind}" if field.label == field.LABEL_REPEATED else kind


def describe_types(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"value {scope}.{enum.name}.{value.name} = {value.number}"
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            yield f"field {name}.{field.name} = {field.number}: {describe_field(message, field)}"
        yield from describe_types(name, message.nested_type, message.enum_type)


def describe(files):
    """One line for each thing that a client can depend on."""
    lines = set()
    for file in files:
        lines.update(describe_types(file.package, file.message_type, file.enum_type))
        for service in file.service:
            for method in service.method:
                takes = "stream " * method.client_streaming + method.input_type
                gives = "stream " * method.server_streaming + method.output_type
                lines.add(f"method {file.package}.{service.name}/{method.name}({takes}) returns ({gives})")
    return lines
