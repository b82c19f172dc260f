import {
  type CallHandler,
  type ExecutionContext,
  Inject,
  Injectable,
  type OnModuleInit,
} from '@nestjs/common';
import {
  ApplicationConfig,
  DiscoveryService,
  HttpAdapterHost,
  ModulesContainer,
} from '@nestjs/core';
import { type Observable, throwError } from 'rxjs';
import { Engine } from '../core/engine.js';
import { IdempotencyException } from '../core/exception.js';
import { describeMutation } from '../graphql/mutation.js';
import { ProtectedMutation } from '../graphql/protected-mutation.js';
import { holdFastifyAnswers } from '../http/response/fastify-buffer.js';
import { ProtectedRequest } from '../http/protected-request.js';
import { describeRoute, isSafeMethod } from '../http/route.js';
import { documentInSwagger } from '../http/swagger.js';
import type { Protector } from './idempotency.interceptor.js';
import { type IdempotencyModuleOptions, MODULE_OPTIONS } from '../core/options.js';
import { settleBrokerMessages } from '../messaging/brokers/servers.js';
import { describeConsumers } from '../messaging/consumer.js';
import { ProtectedMessage } from '../messaging/protected-message.js';
import { assertNoDecoratedProvider, findHandlers } from './find-handlers.js';
import type { Handler } from '../transport/handler.js';
import { metadata, WATCHED } from '../transport/metadata.js';
import { leadGlobalInterceptors, placeInterceptors } from './place-interceptors.js';

/** One request or message, as the first and the last interceptor of its chain see it. */
interface Protection {
  first(next: CallHandler, onEnd: () => void): Observable<unknown>;
  last(next: CallHandler): Observable<unknown>;
}

/** Takes the place of a finished request, since Nest 10 and 11 keep its context in V8's old space. */
const ENDED = { last: () => throwError(() => new IdempotencyException('idempotency_timeout')) };

type Protect = (context: ExecutionContext) => Protection | undefined;

// Not a WeakMap: one whose values refer to their keys makes every garbage collection slower.
const PROTECTION = Symbol('protection');
type Context = ExecutionContext & { [PROTECTION]?: Pick<Protection, 'last'> };

/** Wires the decorated handlers of one app, before Nest builds its routes and listeners. */
@Injectable()
export class ProtectedHandlers implements Protector, OnModuleInit {
  private readonly byController = new Map<object, Map<string | undefined, Protect>>();

  constructor(
    @Inject(MODULE_OPTIONS) options: IdempotencyModuleOptions,
    @Inject(Engine) engine: Engine,
    @Inject(ApplicationConfig) config: ApplicationConfig,
    @Inject(ModulesContainer) modules: ModulesContainer,
    @Inject(DiscoveryService) private readonly discovery: DiscoveryService,
    @Inject(HttpAdapterHost) private readonly adapterHost: HttpAdapterHost,
  ) {
    const handlers = findHandlers(discovery);
    for (const handler of handlers) {
      if (!handler.options) continue;
      placeInterceptors(handler);
      if (handler.isMessageHandler) continue;
      if (handler.isMutation) {
        const mutation = describeMutation(handler, options);
        this.register(handler, (context) => new ProtectedMutation(engine, mutation, context));
        continue;
      }
      const route = describeRoute(handler, options);
      documentInSwagger(handler, route);
      this.register(handler, (context) =>
        isSafeMethod(context.getArgByIndex<{ method: string }>(0).method)
          ? undefined
          : new ProtectedRequest(engine, route, context),
      );
    }
    const consumers = describeConsumers(handlers, options);
    for (const consumer of consumers) {
      this.register(consumer.handler, (context) => new ProtectedMessage(engine, consumer, context));
    }
    settleBrokerMessages(modules, engine, consumers, handlers);
    leadGlobalInterceptors(config, this);
    // As early as possible, to precede the hooks of plugins. A testing module has no adapter yet.
    holdFastifyAnswers(adapterHost.httpAdapter);
  }

  onModuleInit(): void {
    assertNoDecoratedProvider(this.discovery);
    holdFastifyAnswers(this.adapterHost.httpAdapter);
  }

  /** Runs at up to three places in a chain, and acts at the first. */
  intercept(context: Context, next: CallHandler): Observable<unknown> {
    const ofController = this.byController.get(context.getClass());
    if (!ofController || context[PROTECTION]) return next.handle();
    const protection = ofController.get(metadata(WATCHED, context.getHandler()))?.(context);
    if (!protection) return next.handle();
    context[PROTECTION] = protection;
    return protection.first(next, () => (context[PROTECTION] = ENDED));
  }

  /** In a chain with no other interceptor, it is the first as well. */
  interceptLast(context: Context, next: CallHandler): Observable<unknown> {
    const handle = (): Observable<unknown> => context[PROTECTION]?.last(next) ?? next.handle();
    return this.intercept(context, { handle });
  }

  private register({ controller, name }: Handler, protect: Protect): void {
    if (!this.byController.has(controller)) this.byController.set(controller, new Map());
    this.byController.get(controller)!.set(name, protect);
  }
}
