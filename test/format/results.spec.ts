import 'reflect-metadata';
import { execFile } from 'node:child_process';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { promisify } from 'node:util';
import { jest } from '@jest/globals';
import { ClassSerializerInterceptor, HttpException } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import axios from 'axios';
import { Exclude, Expose, instanceToPlain, Transform } from 'class-transformer';
import { Decimal } from 'decimal.js';
import fc from 'fast-check';
import nodeFetch from 'node-fetch';
import { Codec } from '../../libs/idempotency/src/core/codec/codec.js';
import { comparableArguments } from '../../libs/idempotency/src/graphql/comparable-arguments.js';
import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { newKey } from '../support/http-client.js';
import { useApp } from '../support/suite.js';
import { Invoice } from './invoice.entity.js';

const t = useApp({
  typeorm: { entities: [Charge, Invoice] },
  providers: [{ provide: APP_INTERCEPTOR, useClass: ClassSerializerInterceptor }],
});

/** What a step and a `run()` give back, first and on a retry. */
async function copiesOf(work) {
  const [copies, address] = [[], { consumer: 'results', key: newKey() }];
  let runs = 0;
  const attempt = () =>
    t.idempotency.run(address, async () => {
      copies.push(await t.idempotency.step('read', () => (runs++, work())));
      if (copies.length === 1) throw new Error('A passing fault');
      return work();
    });
  await expect(attempt()).rejects.toThrow('A passing fault');
  copies.push((await attempt()).result, (await attempt()).result);
  expect(runs).toBe(1);
  return copies;
}

class Card {
  @Transform(({ value }) => `**${value.slice(-4)}`) number = '4242424242424242';
  @Exclude() code = '737';
  @Exclude({ toClassOnly: true }) brand = 'Visa';
}

describe('a result comes back as it was', () => {
  test.each([
    ['a date', { at: new Date(1) }],
    ['a bigint', 2n ** 70n],
    ['bytes', [Buffer.from([0, 255]), new Uint8Array([1])]],
    ['a map and a set', new Map([[1, new Set(['a'])]])],
    ['what JSON blurs', { a: undefined, b: [undefined, NaN, -0, Infinity] }],
    ['text like the mark', '3\x01'],
    ['nothing', undefined],
  ])('%s', async (_, value) => {
    for (const copy of await copiesOf(() => value)) expect(copy).toStrictEqual(value);
  });

  test('any plain value', async () => {
    const codec = new Codec();
    const values = fc.anything({ withBigInt: true, withDate: true, withMap: true, withSet: true });
    await fc.assert(
      fc.asyncProperty(values, async (value) => {
        expect(codec.decode(await codec.encode(value, 'it'))).toEqual(value);
      }),
      { seed: 14, numRuns: 300, examples: [[-0], [JSON.parse('{"__proto__":{"a":1}}')]] },
    );
  });

  test('a cycle, a shared member and a promise', async () => {
    const shared = { id: 1 };
    const value = { a: shared, b: shared, later: Promise.resolve(new Date(2)) };
    for (const copy of await copiesOf(() => Object.assign(value, { self: value }))) {
      expect([copy.self === copy, copy.a === copy.b]).toEqual([true, true]);
      await expect(copy.later).resolves.toEqual(new Date(2));
    }
  });

  test('an entity, which can be saved again with its bytes', async () => {
    const invoices = t.dataSource.getRepository(Invoice);
    const columns = { signature: Buffer.from([0, 200]), dueAt: new Date(5) };
    const { id } = await invoices.save({ ...columns, total: new Decimal('1.50') });
    for (const copy of await copiesOf(() => invoices.findOneBy({ id }))) {
      expect(copy).toBeInstanceOf(Invoice);
      await invoices.save({ ...copy });
      expect(await invoices.findOneBy({ id })).toMatchObject({
        ...columns,
        total: new Decimal(1.5),
      });
    }
  });

  test("a getter is not called, and is still the entity's own", async () => {
    for (const copy of await copiesOf(() => Invoice.loaded({ id: 1 }))) {
      expect(() => copy.tax).toThrow('not been joined');
      expect({ ...Object.assign(copy, { lines: [1, 2] }) }.tax).toBe(2);
    }
  });

  test('another instance becomes its toJSON(), or its data', async () => {
    class Row {
      at = new Date(3);
      describe() {}
    }
    const value = [new Decimal('0.1'), new URL('http://a.test/'), new Row()];
    for (const copy of await copiesOf(() => value)) {
      expect(copy).toStrictEqual(['0.1', 'http://a.test/', { at: new Date(3) }]);
    }
  });
});

describe('serializers still mask and hide', () => {
  test('in the answer of a route that has resumed', async () => {
    t.script.handler = async ({ idempotency, run }) => {
      const card = await idempotency.step('card', () => new Card());
      if (run % 2) throw new Error('A passing fault');
      return card;
    };
    const key = newKey();
    await t.post('/run', { key });
    const [{ result }] = await t.sql('SELECT result FROM idempotency_steps WHERE key = $1', [key]);
    expect(result.toString()).not.toContain('737');
    expect((await t.post('/run', { key })).json).toEqual({ number: '**4242', brand: 'Visa' });
  });

  test('in a subclass, a class that exposes little, and two classes of one name', async () => {
    class CompanyCard extends Card {}
    @Exclude()
    class Profile {
      @Expose() name = 'Ann';
      secret = 'x';
    }
    const twins = ['a', 'b', 'b'].map((hidden) => {
      class Item {
        a = 1;
        b = 2;
      }
      Exclude()(Item.prototype, hidden);
      return new Item();
    });
    const value = [new CompanyCard(), new Profile(), ...twins];
    for (const copy of await copiesOf(() => value)) {
      expect(instanceToPlain(copy)).toEqual(instanceToPlain(value));
      expect(() => copy[1].secret).toThrow('@Exclude()');
      expect(copy[3]).toBeInstanceOf(twins[1].constructor);
    }
  });

  test('an excluded owner cannot become a filter that matches everyone', async () => {
    const invoices = t.dataSource.getRepository(Invoice);
    for (const copy of await copiesOf(() => invoices.save(invoices.create({ ownerId: 'bob' })))) {
      expect(() => invoices.findBy({ ownerId: copy.ownerId })).toThrow('"ownerId" is marked');
      expect(Object.assign(copy, { ownerId: 'ann' }).ownerId).toBe('ann');
    }
  });

  // The second is the order in which webpack reads a package, and gives another build of it.
  test.each(['main', 'module,main'])('in a bundle that takes "%s"', async (fields) => {
    const folder = await mkdtemp('build/bundle-');
    const [source, bundle] = [join(folder, 'main.js'), join(folder, 'bundle.cjs')];
    await writeFile(
      source,
      `import 'reflect-metadata';
       import { Exclude } from 'class-transformer';
       import { Codec } from '../../libs/idempotency/src/core/codec/codec.ts';
       class User { name = 'Ann'; hash = 'secret'; }
       Exclude()(User.prototype, 'hash');
       const codec = new Codec();
       codec.open(() => []).then(async () => console.log(String(await codec.encode(new User(), 'it'))));`,
    );
    const run = promisify(execFile);
    const flags = ['--bundle', '--platform=node', `--main-fields=${fields}`, `--outfile=${bundle}`];
    try {
      await run('node_modules/.bin/esbuild', [source, ...flags]);
      const { stdout } = await run(process.execPath, [bundle]);
      expect(stdout).toContain('[["name","Ann"],["hash"]],"class:User"');
    } finally {
      await rm(folder, { recursive: true });
    }
  });
});

describe('what would come back changed is an error that names the step and the path', () => {
  class Secretive {
    #cents = 1;
    cents() {
      return this.#cents;
    }
  }
  const post = { method: 'POST' };
  test.each([
    ["fetch()'s response", () => fetch(`${t.url}/none`, post), /is an instance of _?Response/],
    ["node-fetch's", () => nodeFetch(`${t.url}/none`, post), 'is an instance of Response'],
    [
      "axios's",
      () => axios.post(`${t.url}/none`, {}, { validateStatus: null, proxy: false }),
      / at config\./,
    ],
    ['a stream', () => ({ body: Readable.from([]) }), 'Readable at body'],
    ['an error', () => [{ reason: new Error('Declined') }], 'Error at [0].reason'],
    ['a pattern', () => ({ a: [/x/] }), 'RegExp at a[0]'],
    ['private members', () => ({ fee: new Secretive() }), 'Secretive at fee'],
    [
      'a getter',
      () => ({
        get ok() {
          throw new Error('Called');
        },
      }),
      'a getter at ok',
    ],
    ['a function', () => ({ cancel() {} }), 'a function at cancel'],
  ])('%s', async (_, work, message) => {
    t.script.handler = async ({ idempotency, charges }) => {
      await idempotency.step('charge', async () => (await charges.save({ amount: 1 }), work()));
    };
    expect((await t.post('/run')).status).toBeGreaterThanOrEqual(500);
    expect(logs.join()).toMatch(/Cannot store the result of the step \W+charge/);
    expect(logs.join()).toMatch(message);
    expect(await t.charges()).toBe(0);
  });
});

test('two entities of one name are refused', async () => {
  const [codec, types] = [new Codec(), [class {}, class {}]];
  await codec.open(() => types.map((type) => ({ name: 'entity:User', type })));
  await expect(codec.encode(new types[0](), 'it')).rejects.toThrow('Another class has its name');
});

test('a stored class that this instance lacks asks for a retry, even if the handler catches it', async () => {
  const work = jest.fn(() => new Card());
  t.script.handler = async ({ idempotency }) => {
    await idempotency.step('card', work).catch(() => Promise.reject(new HttpException('No', 402)));
    throw new Error('A passing fault');
  };
  const key = newKey();
  await t.post('/run', { key });
  await t.sql(
    `UPDATE idempotency_steps SET result = convert_to(replace(convert_from(result, 'UTF8'), 'class:Card', 'class:Gone'), 'UTF8') WHERE key = $1`,
    [key],
  );
  const { status, json } = await t.post('/run', { key });
  expect([status, json.code, work.mock.calls.length]).toEqual([503, 'idempotency_unavailable', 1]);
});

test.each(['swc', 'esbuild', 'tsc'])(
  'private fields that %s compiled do not pass for equal arguments',
  async (compiler) => {
    const source = 'class Money { #cents; constructor(cents) { this.#cents = cents; } }';
    const compile = {
      swc: `require('@swc/core').transformSync(source, { jsc: { target: 'es2021' } }).code`,
      esbuild: `require('esbuild').transformSync(source, { target: 'es2021' }).code`,
      tsc: `require('typescript').transpile(source, { target: 'es2021' })`,
    }[compiler];
    const { stdout } = await promisify(execFile)(process.execPath, [
      '-p',
      `const source = process.argv[1]; ${compile}`,
      source,
    ]);
    const Money = new Function(`${stdout}; return Money`)();
    const info = { fieldName: 'pay', parentType: { getFields: () => ({ pay: { args: [] } }) } };
    expect(() => comparableArguments({ fee: new Money(1) }, info)).toThrow('#private members');
  },
);
