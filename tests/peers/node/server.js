// Follows a script, a JSON list of {code, pushback, hang}, and then echoes. Prints its port, then each
// arrival and cancellation as a line of JSON.
const grpc = require("@grpc/grpc-js");
const Witness = require("./witness");

const script = JSON.parse(process.argv[2]);
const report = (event) => console.log(JSON.stringify(event));

// Gives the error to answer with, null to succeed, or undefined to say nothing.
function arrive(call) {
  const step = script.shift() ?? {};
  report({
    kind: "arrival",
    at: performance.now() / 1000,
    timeout: (call.getDeadline() - Date.now()) / 1000,
    headers: call.metadata.getMap(),
  });
  if (step.hang) {
    call.on("cancelled", () => report({ kind: "cancellation" }));
    return undefined;
  }
  if (!step.code) return null;
  const metadata = new grpc.Metadata();
  if (step.pushback) metadata.set("grpc-retry-pushback-ms", step.pushback);
  return { code: grpc.status[step.code], details: "scripted", metadata };
}

function unary(call, answer) {
  const error = arrive(call);
  if (error !== undefined) answer(error, call.request);
}

function download(call) {
  const error = arrive(call);
  if (error) return call.emit("error", error);
  for (const text of call.request.text) call.write({ text });
  call.end();
}

function upload(call, answer) {
  const error = arrive(call);
  if (error) return call.once("data", () => answer(error));
  const texts = [];
  call.on("data", (note) => texts.push(note.text));
  call.on("end", () => answer(null, { text: texts.join("") }));
}

function chat(call) {
  const error = arrive(call);
  if (error) return call.once("data", () => call.emit("error", error));
  call.on("data", (note) => call.write(note));
  call.on("end", () => call.end());
}

const server = new grpc.Server();
server.addService(Witness.service, { Read: unary, Write: unary, Download: download, Upload: upload, Chat: chat });
server.bindAsync("127.0.0.1:0", grpc.ServerCredentials.createInsecure(), (error, port) => {
  if (error) throw error;
  report({ port });
});
