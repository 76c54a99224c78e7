const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const definition = loader.loadSync(path.join(__dirname, "../../../protos/witness.proto"));
module.exports = grpc.loadPackageDefinition(definition).witness.Witness;
