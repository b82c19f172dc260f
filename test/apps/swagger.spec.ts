import { Body, Controller, Delete, Get, Headers, HttpCode, Post, Put } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  ApiHeader,
  ApiProperty,
  ApiQuery,
  ApiResponse,
  DocumentBuilder,
  SwaggerModule,
} from '@nestjs/swagger';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { logger, moduleOf } from '../support/app.js';

class Payment {
  @ApiProperty({ type: Number }) amount;
}
const PAYMENT = { $ref: '#/components/schemas/Payment' };

async function operationsOf(controller, options?, beforeDocument?) {
  const imports = [IdempotencyModule.forRoot({ store: new MemoryStore(), ...options })];
  const root = moduleOf({ imports, controllers: [controller] });
  const app = await NestFactory.create(root, { logger, abortOnError: false });
  await beforeDocument?.();
  const { paths } = SwaggerModule.createDocument(app, new DocumentBuilder().build());
  await app.close();
  return JSON.parse(JSON.stringify(paths['/']));
}

/** The `POST /` operation of a controller with these decorators, listed as they would be written. */
async function postWith(onMethod, onClass = []) {
  @Controller()
  class Payments {
    @Post() create() {}
  }
  const { prototype } = Payments;
  const descriptor = Object.getOwnPropertyDescriptor(prototype, 'create');
  Reflect.decorate(onMethod, prototype, 'create', descriptor);
  Reflect.decorate(onClass, Payments);
  return (await operationsOf(Payments)).post;
}

const schemaOf = (response) => Object.values(response.content)[0].schema;

test('a decorated route documents the header, the replay and the three refusals', async () => {
  const { parameters, responses } = await postWith([Idempotent()]);
  expect(parameters).toEqual([
    {
      name: 'Idempotency-Key',
      in: 'header',
      required: true,
      description: expect.stringContaining('every retry'),
      schema: { type: 'string', minLength: 1, maxLength: 255 },
    },
  ]);
  expect(Object.keys(responses)).toEqual(['201', '400', '409', '422']);
  expect(Object.keys(responses[201].headers)).toEqual(['Idempotent-Replayed']);
  expect(Object.keys(responses[409].headers)).toEqual(['Retry-After']);
  const { schema, example } = responses[422].content['application/problem+json'];
  expect(schema.properties.code.enum).toEqual(['idempotency_key_reused']);
  expect(example).toMatchObject({ status: 422, code: 'idempotency_key_reused' });
});

test('on a controller, each changing route keeps its status, and GET is untouched', async () => {
  @Idempotent()
  @Controller()
  class Payments {
    @Get() list() {}
    @Put() replace(@Body() body: Payment) {
      return body;
    }
    @Delete() @HttpCode(204) remove() {}
  }
  const { get, put, delete: remove } = await operationsOf(Payments);
  expect([get.parameters, get.responses]).toEqual([[], { 200: { description: '' } }]);
  expect(Object.keys(put.responses)).toEqual(['200', '400', '409', '422']);
  expect(schemaOf(put.requestBody)).toEqual(PAYMENT);
  expect(put.operationId).toBe('Payments_replace');
  expect(Object.keys(remove.responses)).toEqual(['204', '400', '409', '422']);
});

test.each([
  [{ key: 'X-Request-Key' }, [{ name: 'X-Request-Key', required: true }]],
  [{ required: false }, [{ name: 'Idempotency-Key', required: false }]],
  [{ key: () => 'from the body' }, []],
])('the header follows the options %p', async (options, expected) => {
  expect((await postWith([Idempotent(options)])).parameters).toMatchObject(expected);
});

describe.each([
  ['above, on the method', (own) => postWith([...own, Idempotent()])],
  ['below, on the method', (own) => postWith([Idempotent(), ...own])],
  ['above, on the class', (own) => postWith([], [...own, Idempotent()])],
  ['below, on the class', (own) => postWith([], [Idempotent(), ...own])],
  ['on the class of a decorated method', (own) => postWith([Idempotent()], own)],
  ['on a method of a decorated class', (own) => postWith(own, [Idempotent()])],
])("the app's own decorators %s", (_, documented) => {
  test('keep their answers', async () => {
    const { responses } = await documented([
      ApiResponse({ status: 201, type: Payment, headers: { Location: {} } }),
      ApiResponse({ status: 402, description: 'Declined' }),
      ApiResponse({ status: 409, description: 'Already paid', type: Payment }),
    ]);
    expect(Object.keys(responses)).toEqual(['201', '400', '402', '409', '422']);
    expect(Object.keys(responses[201].headers)).toEqual(['Idempotent-Replayed', 'Location']);
    expect([schemaOf(responses[201]), schemaOf(responses[409])]).toEqual([PAYMENT, PAYMENT]);
    expect(responses[402]).toEqual({ description: 'Declined' });
    expect(responses[409].description).toMatch(/^Already paid\n\nA request with this key[^\n]*$/);
  });

  test('keep their description of the header', async () => {
    const own = { name: 'idempotency-key', description: 'The order number' };
    expect((await documented([ApiHeader(own)])).parameters).toMatchObject([own]);
  });

  test('keep other parameters, one of the same name included', async () => {
    const own = [ApiHeader({ name: 'X-Tenant' }), ApiQuery({ name: 'Idempotency-Key' })];
    const { parameters } = await documented(own);
    expect(parameters.map((parameter) => `${parameter.in} ${parameter.name}`).sort()).toEqual([
      'header Idempotency-Key',
      'header X-Tenant',
      'query Idempotency-Key',
    ]);
  });
});

test('a handler that reads the header lists it once', async () => {
  @Controller()
  class Payments {
    @Post() @Idempotent() create(@Headers('idempotency-key') key: string) {
      return key;
    }
  }
  expect((await operationsOf(Payments)).post.parameters).toHaveLength(1);
});

test('a second app documents the same controller by its own options', async () => {
  @Controller()
  class Payments {
    @Post() @Idempotent() create() {}
  }
  const first = await operationsOf(Payments);
  const second = await operationsOf(Payments, { key: 'X-Key' });
  expect(second.post.parameters).toMatchObject([{ name: 'X-Key' }]);
  expect(second.post.responses).toEqual(first.post.responses);
});

test("the CLI plugin's metadata is kept, though it is loaded after the app is created", async () => {
  class Base {
    @Put() replace() {}
  }
  @Idempotent()
  @Controller()
  class Payments extends Base {
    @Post() create() {}
  }
  const responses = [{ status: 400, description: 'Bad amount' }];
  const inferred = {
    Payments: { create: { summary: 'Pay', type: Payment, responses } },
    Base: { replace: { type: [Payment] } },
  };
  const load = () =>
    SwaggerModule.loadPluginMetadata(async () => ({
      '@nestjs/swagger': { controllers: [[Promise.resolve({ Payments, Base }), inferred]] },
    }));
  const { post, put } = await operationsOf(Payments, {}, load);
  expect(post.summary).toBe('Pay');
  expect(schemaOf(post.responses[201])).toEqual(PAYMENT);
  expect(post.responses[201].headers).toHaveProperty('Idempotent-Replayed');
  expect(post.responses[400].description).toMatch(/^Bad amount\n\nThe idempotency key/);
  expect(schemaOf(put.responses[200])).toEqual({ type: 'array', items: PAYMENT });
});
