// Calls Read once and prints the status's name. Arguments: address, service config, timeout in ms.
const grpc = require("@grpc/grpc-js");
const Witness = require("./witness");

const [address, config, timeout] = process.argv.slice(2);
const client = new Witness(address, grpc.credentials.createInsecure(), {
  "grpc.service_config": config,
  "grpc.enable_http_proxy": 0,
});

client.waitForReady(Date.now() + 30000, () => {
  client.Read({}, { deadline: Date.now() + Number(timeout) }, (error) => {
    console.log(grpc.status[error ? error.code : 0]);
    client.close();
  });
});
