import {
  Args,
  Field,
  GqlExecutionContext,
  Int,
  Mutation,
  ObjectType,
  Resolver,
} from '@nestjs/graphql';
import { InjectRepository } from '@nestjs/typeorm';
import { IdempotencyService, Idempotent, type KeyStatus } from 'nestjs-idempotency-keys';
import { Column, Entity, PrimaryGeneratedColumn, Repository } from 'typeorm';

@Entity()
@ObjectType()
export class Payment {
  @PrimaryGeneratedColumn() @Field(() => Int) id!: number;
  @Column() @Field(() => Int) amount!: number;
}

@Resolver(() => Payment)
export class PaymentsResolver {
  constructor(@InjectRepository(Payment) private readonly payments: Repository<Payment>) {}

  @Mutation(() => Payment)
  @Idempotent()
  pay(
    @Args('idempotencyKey') _key: string,
    @Args('amount', { type: () => Int }) amount: number,
  ): Promise<Payment> {
    return this.payments.save(this.payments.create({ amount }));
  }
}

type Input = { input: { clientMutationId: string } };

export const byMutationId = Idempotent({
  key: (context) => GqlExecutionContext.create(context).getArgs<Input>().input.clientMutationId,
});

export function findPayment(idempotency: IdempotencyService): Promise<KeyStatus | undefined> {
  return idempotency.find({ clientId: 'alice', key: ['8e03978e', 'pay'] });
}
