import { UseGuards } from '@nestjs/common';
import {
  Args,
  Context,
  createUnionType,
  Field,
  GqlExecutionContext,
  InputType,
  Int,
  Mutation,
  ObjectType,
  Parent,
  Query,
  ResolveField,
  Resolver,
  Subscription,
} from '@nestjs/graphql';
import { Exclude } from 'class-transformer';
import { Decimal } from 'decimal.js';
import { GraphQLScalarType } from 'graphql';
import { Idempotent } from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';
import { Charge } from '../support/charge.entity.js';

/** Like a decimal library's class: the library cannot know it, and JSON would lose it. */
export class Money {
  #cents;
  constructor(cents) {
    this.#cents = cents;
  }
  format() {
    return (this.#cents / 100).toFixed(2);
  }
}

export const scalars = {
  Money: new GraphQLScalarType({
    name: 'Money',
    serialize: (money) => money.format(),
    parseValue: (text) => new Money(Math.round(text * 100)),
  }),
  Big: new GraphQLScalarType({ name: 'Big', serialize: (value) => String(value + 1n - 1n) }),
};

@ObjectType()
export class Receipt {
  @Field(() => Int) id;
  @Field(() => Int) amount;
  @Field(() => Date, { nullable: true }) createdAt;
  @Field(() => scalars.Big, { nullable: true }) serial;
  @Field(() => scalars.Money, { nullable: true }) fee;
  @Field(() => String, { nullable: true }) @Exclude() cardNumber;
  @Field(() => Receipt, { nullable: true }) parent;
  @Field(() => String, { nullable: true }) declare total: Decimal;

  @Field(() => String)
  get label() {
    return `Receipt ${this.id}`;
  }
}

@ObjectType()
export class Decline {
  @Field(() => String) reason;
}

/** No decorator makes it known, but the schema-first app's union asks for it. */
export class Row {
  id = 1;
}

const Attempt = createUnionType({ name: 'Attempt', types: () => [Receipt, Decline] });

@InputType()
class Card {
  @Field(() => String) number;
  @Field(() => Int, { defaultValue: 2030 }) year;
  @Field(() => [scalars.Money], { nullable: true }) limits;
}

/** The same schema, for the apps that start from it. */
export const typeDefs = `
  scalar DateTime
  scalar Money
  scalar Big
  input Card { number: String!, year: Int! = 2030, limits: [Money!] }
  type Receipt {
    id: Int!, amount: Int!, createdAt: DateTime, serial: Big, fee: Money, cardNumber: String
    parent: Receipt, label: String!, storedAmount: Int, year: Int, className: String
    total: String, tripled: String
  }
  type Decline { reason: String! }
  union Attempt = Receipt | Decline
  type Query { ping: String! }
  type Subscription { ticks: Int! }
  type Mutation {
    charge(amount: Int!, card: Card, idempotencyKey: String): Receipt
    attempt(amount: Int!, idempotencyKey: String): Attempt
  }`;

/** Stands in for authentication, and finds the request as a real app's guard does. */
const clientGuard = {
  canActivate(context) {
    const { req } = GqlExecutionContext.create(context).getContext();
    const id = req.headers['x-client'];
    if (id) req.user = { id };
    return id !== 'blocked';
  },
};

const optional = (type) => ({ type: () => type, nullable: true });

/** A test can set `script.run(receipt, context)`, which follows the write, or `script.instead(amount)`. */
export function shop({ options, decorators = [] } = {}) {
  const script = { calls: 0 };

  @Resolver(() => Receipt)
  @Idempotent(options)
  @UseGuards(clientGuard)
  class ShopResolver {
    constructor(readonly dataSource: DataSource) {}

    @Mutation(() => Receipt, { nullable: true })
    async charge(
      @Args('amount', { type: () => Int }) amount,
      @Context() context,
      @Args('card', optional(Card)) card,
      @Args('idempotencyKey', optional(String)) key,
    ) {
      script.calls++;
      if (script.instead) return script.instead(amount);
      const { id } = await this.dataSource.manager.save(Charge, { amount });
      const receipt = Object.assign(new Receipt(), {
        id,
        amount,
        createdAt: new Date(),
        serial: 2n ** 70n,
        fee: new Money(29),
        cardNumber: card?.number,
      });
      return script.run ? script.run(receipt, context, key) : receipt;
    }

    @Mutation(() => Attempt, { nullable: true })
    async attempt(
      @Args('amount', { type: () => Int }) amount,
      @Context() context,
      @Args('idempotencyKey', optional(String)) key,
    ) {
      if (amount > 100) return Object.assign(new Decline(), { reason: 'Too much' });
      return this.charge(amount, context, undefined, key);
    }

    @Query(() => String)
    ping() {
      return 'pong';
    }

    @Subscription(() => Int)
    async *ticks() {
      yield { ticks: 1 };
    }

    @ResolveField(() => Int, { nullable: true })
    async storedAmount(@Parent() receipt, @Context() { charges }) {
      return (await charges.load(receipt.id))?.amount;
    }

    @ResolveField(() => Int, { nullable: true })
    year(@Parent() receipt) {
      return receipt.createdAt.getUTCFullYear();
    }

    @ResolveField(() => String, { nullable: true })
    tripled(@Parent() receipt) {
      return receipt.total.times(3).toFixed(2);
    }

    @ResolveField(() => String, { nullable: true })
    className(@Parent() receipt) {
      return receipt.constructor.name;
    }
  }
  for (const decorate of decorators) decorate(ShopResolver);
  return { script, resolver: ShopResolver };
}
