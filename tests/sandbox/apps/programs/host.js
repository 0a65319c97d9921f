const assert = require("node:assert");
const { execSync } = require("node:child_process");
const os = require("node:os");
const test = require("node:test");

test("a child answers", () => assert.equal(execSync("expr 2 + 40").toString(), "42\n"));
test("only loopback is there", () => assert.deepEqual(Object.keys(os.networkInterfaces()), ["lo"]));
