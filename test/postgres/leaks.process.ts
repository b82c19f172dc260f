// Sends many keys through one app, and reports what it holds after each round. It runs outside
// Jest, whose sandbox slows every request and keeps objects of its own alive.
import { Agent } from 'node:http';
import { Session } from 'node:inspector/promises';
import { BadRequestException, ServiceUnavailableException } from '@nestjs/common';
import { startApp } from '../support/app.js';
import { scripted } from '../support/scripted.controller.js';
import { sleep, until } from '../support/waiting.js';

const [warmUpKeys, rounds, keysInRound] = process.argv.slice(2).map(Number);

const { script, controller } = scripted();
const hangUps = new Map();
let ended = 0;
script.handler = async ({ body: { n }, dataSource }) => {
  if (n % 10 === 1) throw new BadRequestException();
  if (n % 10 === 2) throw new ServiceUnavailableException();
  if (n % 10 === 3) await dataSource.transaction((manager) => manager.query('SELECT 1'));
  if (n % 10 === 4) await sleep(1, hangUps.get(n).abort());
  if (n % 10 === 5) await dataSource.query('INSERT INTO charges DEFAULT VALUES');
};
const t = await startApp({
  controllers: [controller],
  options: { onOutcome: () => ended++ },
  // A small pool is full after the warm-up, so it cannot grow later.
  typeorm: { poolSize: 3, extra: { idleTimeoutMillis: 0 } },
  nest: { logger: false },
});

let [started, sent] = [0, 0];
async function sendKeys(count) {
  const agent = new Agent({ keepAlive: true });
  const last = started + count;
  const send = (n, signal) => {
    sent++;
    const request = { key: `key-${n}`, client: `client-${n}`, body: { n }, agent, signal };
    return t.post('/run', request).catch(() => {});
  };
  const client = async () => {
    while (started < last) {
      const n = started++;
      hangUps.set(n, new AbortController());
      await Promise.all([send(n, hangUps.get(n).signal), n % 10 === 6 && send(n)]);
      hangUps.delete(n);
    }
  };
  await Promise.all(Array.from({ length: 16 }, client));
  await until(() => ended === sent);
  agent.destroy();
  await sleep(200);
  await until(async () => (await t.locks()) + (await t.openTransactions()) === 0);
}

/** Every live object, and every entry in one. Unlike bytes, this does not move as V8 compiles. */
async function countLiveValues() {
  const session = new Session();
  session.connect();
  const { result: prototype } = await session.post('Runtime.evaluate', {
    expression: 'Object.prototype',
  });
  const { objects } = await session.post('Runtime.queryObjects', {
    prototypeObjectId: prototype.objectId,
  });
  const { result } = await session.post('Runtime.callFunctionOn', {
    objectId: objects.objectId,
    functionDeclaration: `function () {
      const { isMap, isSet } = process.getBuiltinModule('node:util').types;
      const sizeOf = (it) =>
        isMap(it) || isSet(it) ? it.size : ArrayBuffer.isView(it) ? 0 : Reflect.ownKeys(it).length;
      return this.reduce((count, it) => count + 1 + sizeOf(it), 0);
    }`,
  });
  session.disconnect();
  return result.value;
}

async function holdings() {
  const { master, connectedQueryRunners } = t.dataSource.driver;
  const held = {
    locks: await t.locks(),
    openTransactions: await t.openTransactions(),
    runners: connectedQueryRunners.length,
    waiters: master.waitingCount,
  };
  globalThis.gc();
  const heapBytes = process.memoryUsage().heapUsed;
  return { held, heapBytes, liveValues: await countLiveValues() };
}

await sendKeys(warmUpKeys);
const samples = [await holdings()];
for (let round = 0; round < rounds; round++) {
  await sendKeys(keysInRound);
  samples.push(await holdings());
}
console.log(JSON.stringify({ samples, records: await t.records() }));
await t.close();
